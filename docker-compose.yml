# Everything on one machine. Only the console has a password, so every port is on loopback. See docs/deploy.md.
name: stream-rita

x-healthcheck: &healthcheck
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 60s

x-service: &service
  restart: unless-stopped
  logging: {driver: local} # This driver rotates its logs, and the default does not.

x-rita: &rita
  <<: *service
  build: {context: ., dockerfile: deploy/Dockerfile}
  stop_grace_period: 20s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: &addresses
    STREAM_RITA_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
    STREAM_RITA_REDIS__URL: redis://redis:6379/0
  volumes:
    - &config
      type: bind
      source: ${RITA_CONFIG:-./deploy/compose/rita.toml}
      target: /etc/stream-rita/rita.toml
      read_only: true
      bind: {create_host_path: false} # Otherwise a mistyped path would become an empty directory.
  depends_on:
    kafka: {condition: service_healthy}
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *rita
  command: [worker, --host, 0.0.0.0, --port, "9464"]
  volumes: [*config, /tmp]
  networks: &scraped
    default: {aliases: [workers]} # Prometheus scrapes every address of this name.
  healthcheck: &ready
    <<: *healthcheck
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]

services:
  kafka:
    <<: *service
    image: apache/kafka:4.4.0
    environment:
      CLUSTER_ID: c3RyZWFtLXJpdGEtaG9tZQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      # Otherwise an app that sends first would create the outcomes topic with the wrong settings.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 2
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 2
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_HEAP_OPTS: -Xms128m -Xmx1g
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    stop_grace_period: 60s
    healthcheck:
      <<: *healthcheck
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/19092"]

  redis:
    <<: *service
    image: redis:8.2.9-alpine
    command: [redis-server, --port, "6379", --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  worker: *worker

  lookup:
    <<: *rita
    command: [serve, --host, 0.0.0.0, --port, "8016"]
    environment:
      <<: *addresses
      STREAM_RITA_SERVE__TOKEN: # From your shell, if it is set there.
      STREAM_RITA_SERVE__EVENTS_TOKEN: # The same. It turns on POST /v1/events.
    ports: ["127.0.0.1:8016:8016"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8016/readyz')"]

  console:
    <<: *rita
    build: {context: ., dockerfile: deploy/Dockerfile, target: tools, args: {EXTRAS: "avro,study"}}
    # Unless your shell sets a password, `docker compose logs console` shows the one that it made up.
    command: [console, --host, 0.0.0.0, --port, "8017", --random-password]
    environment:
      <<: *addresses
      STREAM_RITA_CONSOLE__PASSWORD:
    volumes: [*config, /tmp]
    ports: ["127.0.0.1:8017:8017"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8017/readyz')"]

  # Copies outcomes from your app's own topic. It needs a [source] table in the config.
  relay:
    <<: *rita
    profiles: [relay]
    command: [relay, --host, 0.0.0.0, --port, "9464"]
    networks: *scraped
    healthcheck: *ready

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/chart/files/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:12.3.1
    environment:
      # Anyone on this machine may look, and nobody can log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/stream-rita.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/compose/grafana-datasource.yml:/etc/grafana/provisioning/datasources/stream-rita.yml:ro
      - ./deploy/compose/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/stream-rita.yml:ro
      - ./deploy/chart/files/dashboard.json:/etc/grafana/dashboards/stream-rita.json:ro
      - grafana:/var/lib/grafana
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

  # The simulated world is a project of its own. Neither of these two sees your config.
  simulated-worker:
    <<: *worker
    profiles: [simulated]
    volumes:
      - &simulated ./deploy/compose/simulated.toml:/etc/stream-rita/rita.toml:ro
      - /tmp

  simulated-world:
    <<: *rita
    profiles: [simulated]
    build: {context: ., dockerfile: deploy/Dockerfile, target: tools}
    command: [replay, --world, "4", --individuals, "10000", --periods, "60", --rate, "1000"]
    restart: "no"
    volumes: [*simulated]
    depends_on:
      simulated-worker: {condition: service_healthy}

volumes:
  kafka:
  redis:
  prometheus:
  grafana:
