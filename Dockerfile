FROM python:3.15-slim
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY relay /src/relay
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[grpc,msk,web]" && rm -r /src
# For sslrootcert=system: the OpenSSL in psycopg's wheel does not know where Debian keeps its certificates.
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
USER 65532:65532
ENTRYPOINT ["relay"]
CMD ["run"]
