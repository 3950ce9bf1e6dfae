# CloudEvents in binary mode. The RELAY_ variables give the database and the brokers.
routes:
  - queue: "*"
    id_header: ce_id
    headers:
      ce_specversion: 1.0
      ce_source: /shop
      ce_type: "com.example.{queue}"
      ce_time: "{created_at}"
      content-type: application/json
