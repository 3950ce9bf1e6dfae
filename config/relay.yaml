# The configuration of the demo and of docker-compose.yml. docs/configuration.md has every setting.

database:
  url: ${DATABASE_URL}  # a libpq URL or keywords; ${VAR} and ${VAR:-default} work in any value

kafka:                  # any librdkafka property, except those that would break a guarantee
  bootstrap.servers: ${KAFKA_BOOTSTRAP_SERVERS:-localhost:9092}

routes:                 # the first match wins; a queue that matches none waits
  - queue: orders
    topic: "shop.{queue}"
    headers:
      source: shop
      version: "{seq}"  # rises in each key's order, so a consumer can drop stale events

http: ${RELAY_HTTP:-127.0.0.1:9464}  # /healthz, /readyz and /metrics
