FROM python:3.13-slim
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY relay /src/relay
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src && rm -r /src
USER 65532:65532
ENTRYPOINT ["relay"]
CMD ["run"]
