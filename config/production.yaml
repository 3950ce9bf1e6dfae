# Every setting, with the defaults noted.

database:
  # With several hosts, the relay follows the primary through a failover.
  # sslrootcert is the authority that signed their certificates; for a public one, write sslrootcert=system.
  url: postgresql://relay@db-1.internal,db-2.internal/shop?sslmode=verify-full&sslrootcert=${SECRETS:-/run/secrets}/database-ca.pem
  password_file: ${SECRETS:-/run/secrets}/database-password  # read anew for each connection

kafka:
  bootstrap.servers: kafka-1.internal:9093,kafka-2.internal:9093
  security.protocol: SASL_SSL
  # ssl.ca.location: /run/secrets/kafka-ca.pem  # default: the system's authorities
  sasl.mechanism: SCRAM-SHA-512
  sasl.username: outbox-relay  # docs/exactly-once.md lists the rights that it needs
  sasl.password.file: ${SECRETS:-/run/secrets}/kafka-password
  compression.type: lz4       # default: none. Azure Event Hubs does not take lz4.

routes:
  - queue: payments
    topic: billing.payments   # default: the queue's name
    delivery: exactly-once    # default: only if the topic is compacted, and otherwise at-least-once
    id_header: message-id     # default: id, which Spring reserves
    keep_delivered: 30d       # default: 24h; 0s keeps no history

  - queue: "analytics.*"      # a glob: * and ? are its wildcards
    retry:
      initial: 5s             # default: 1s, doubled after each rejection
      max: 1m                 # default: 5m
      max_attempts: 10        # default: never give up. An outage never counts.
    keep_delivered: 0s

lease: 10s                    # how soon other relays take over from a dead one
http: 0.0.0.0:9464            # default: off
