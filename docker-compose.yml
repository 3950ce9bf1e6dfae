# The dev stack: `docker compose up`, which prints a link to the page. Its password is for a laptop only.
name: outbox-relay

x-app: &app
  build: .
  environment:
    DATABASE_URL: postgresql://shop:shop@postgres:5432/shop
    KAFKA_BOOTSTRAP_SERVERS: kafka:19092
    RELAY_CONFIG: /app/config/relay.yaml
    RELAY_HTTP: 0.0.0.0:9464
  volumes:
    - ./config:/app/config:ro
    - ./examples:/app/examples:ro

services:
  postgres:
    image: postgres:18
    environment: {POSTGRES_USER: shop, POSTGRES_PASSWORD: shop, POSTGRES_DB: shop}
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP: while it sets itself up, the image runs a server that has only a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, shop]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    ports: ["127.0.0.1:9092:9092"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 5s
      timeout: 20s
      retries: 20

  topics:
    image: apache/kafka:4.4.0
    entrypoint: [/opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092"]
    command: [--create, --if-not-exists, --topic, shop.orders, --partitions, "3"]
    depends_on:
      kafka: {condition: service_healthy}

  migrate:
    <<: *app
    command: [migrate]
    depends_on:
      postgres: {condition: service_healthy}

  relay:
    <<: *app
    command: [run]
    restart: unless-stopped
    ports: ["127.0.0.1:9464:9464"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/healthz')"]
      interval: 5s
    depends_on:
      migrate: {condition: service_completed_successfully}
      topics: {condition: service_completed_successfully}

  shop:
    <<: *app
    entrypoint: [python]
    command: [/app/examples/shop.py]
    depends_on:
      relay: {condition: service_healthy}

  busy-shop:
    <<: *app
    entrypoint: [python]
    command: [/app/examples/busy_shop.py]
    init: true
    depends_on:
      shop: {condition: service_completed_successfully}

  web:
    <<: *app
    command: [web, --listen, "0.0.0.0:9470"]
    restart: unless-stopped
    ports: ["127.0.0.1:9470:9470"]
    depends_on:
      migrate: {condition: service_completed_successfully}
