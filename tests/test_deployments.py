"""PostgreSQL as people really run it."""

import os

import psycopg
import pytest
import trustme

from helpers import ROOT, Traffic, assert_complete, cli, fill, one, payloads, rows, send, states, wait_drained
from stack import tools
from stack.daemon import Relay
from stack.postgres import PgBouncer, Postgres, sql
from stack.process import wait_for


def drained(url):
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as db:
        wait_drained(db)


def filled(url, *arguments, **options):
    with psycopg.connect(url, autocommit=True) as db:
        fill(db, *arguments, **options)


def test_through_pgbouncer_leaving_no_session_state(postgres, new_database, kafka, topic, start_relay):
    with PgBouncer(postgres, pool_size=3) as bouncer:
        url = bouncer.front(new_database(migrated=False))
        cli("migrate", url=url)
        relays = [start_relay(url=url), start_relay(url=url)]
        with Traffic(url, topic) as traffic:
            traffic.let_pass(1000)
        drained(url)
        assert [relay.stop() for relay in relays] == [0, 0]
        clients = [psycopg.connect(url) for _ in range(3)]  # between them, they hold every server connection
        for client in clients:
            assert (
                rows(
                    client,
                    "SELECT name FROM pg_settings WHERE source = 'session' AND name <> ALL ('{application_name,client_encoding}')",
                )
                == []
            )
            assert rows(client, "SELECT statement FROM pg_prepared_statements") == []
            assert (
                one(client, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()") == 0
            )
        for client in clients:
            client.close()
    assert_complete(kafka, topic, traffic.sent)


def test_prepared_transactions(db, kafka, topic, start_relay):
    start_relay()
    for name in ("kept", "dropped"):
        db.execute(f"""BEGIN; SELECT relay.send('{topic}', '"{name}"', 'k'); PREPARE TRANSACTION '{name}{topic}'""")
    send(db, topic, "meanwhile", "k")
    wait_drained(db)
    db.execute(f"ROLLBACK PREPARED 'dropped{topic}'")
    db.execute(f"COMMIT PREPARED 'kept{topic}'")
    wait_drained(db)
    assert payloads(kafka, topic) == ["meanwhile", "kept"]


def test_a_serializable_default(db, url, kafka, topic, start_relay):
    db.execute(f"ALTER DATABASE {db.info.dbname} SET default_transaction_isolation = serializable")
    start_relay()
    with Traffic(url, topic) as traffic:
        traffic.let_pass(1000)
    wait_drained(db)
    assert_complete(kafka, topic, traffic.sent)


def test_a_publication_of_all_tables(db, kafka, topic, start_relay):
    db.execute(
        "CREATE PUBLICATION everything FOR ALL TABLES; SELECT relay.create_queue('pull', keep_delivered => '1 ms')"
    )
    start_relay({"queue": "*", "keep_delivered": "1ms"})
    fill(db, topic, 100)
    fill(db, "pull", 2, keys=1)
    for _ in range(2):
        db.execute("SELECT relay.ack(lease_token) FROM relay.receive('pull')")
    wait_for(lambda: states(db) == {})
    assert_complete(kafka, topic, 100)


def test_a_crash_behind_pgbouncer_that_reuses_numbers(kafka, topic, start_relay):
    with Postgres() as server, PgBouncer(server) as bouncer:
        url = server.create_database()
        daemon = start_relay(url=bouncer.front(url))
        filled(url, topic, 1000)
        drained(url)
        doomed = psycopg.connect(url)
        fill(doomed, topic, 200, start=-200)
        daemon.freeze()  # so that it sees neither the crash nor the sequence going back
        server.kill()
        server.start()
        filled(url, topic, 1000, start=1000)
        daemon.thaw()
        drained(url)
        doomed.close()
    assert_complete(kafka, topic, 2000, duplicates=True)


def test_failover_to_a_synchronous_standby(kafka, topic, start_relay):
    with Postgres() as primary:
        url = primary.create_database("shop")
        with Postgres(standby_of=primary) as standby:
            sql(url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
            sql(url, "SELECT pg_reload_conf()")
            wait_for(lambda: sql(url, "SELECT sync_state FROM pg_stat_replication") == [("sync",)])
            start_relay(url=f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/shop")
            filled(url, topic, 20_000)
            wait_for(lambda: kafka.count(topic), every=0.01)
            primary.kill()
            sql(standby.url(), "SELECT pg_promote()")
            filled(standby.url("shop"), topic, 1000, start=20_000)
            drained(standby.url("shop"))
    assert_complete(kafka, topic, 21_000, duplicates=True)


@pytest.mark.parametrize("version", [14, 18])
def test_the_oldest_and_newest_postgres_with_a_dump_and_restore(version, kafka, topic, start_relay):
    with Postgres(version) as old, Postgres(version) as new:
        url = old.create_database("shop")
        with psycopg.connect(url, autocommit=True) as db:
            assert db.info.server_version // 10000 == version
            for _ in range(2000):  # the new server's transaction ids will be far behind these
                db.execute("SELECT pg_current_xact_id()")
            fill(db, topic, 500)
            first = start_relay(url=url)
            wait_drained(db)
            first.kill()
            db.execute("UPDATE relay.relays SET expires_at = now()")
            fill(db, topic, 500, start=500)
            db.execute("SELECT relay.send(%s, '1500', deliver_at => now() + '1 s')", [topic])
            db.execute("SELECT relay.create_queue('pull'); CREATE TABLE t (gone int, id int PRIMARY KEY, a text)")
            db.execute(
                "ALTER TABLE t DROP gone; SELECT relay.capture('t', 'pull', '{a}'); INSERT INTO t VALUES (1, 'x')"
            )
            db.execute("UPDATE t SET a = 'y'")
            token = one(db, "SELECT lease_token FROM relay.receive('pull', lease => '1 hour')")
        restored = new.create_database("shop", migrated=False)
        tools.run(new.bin / "psql", restored, "-v", "ON_ERROR_STOP=1", input=old.tool("pg_dump", url))

        start_relay(url=restored)
        with psycopg.connect(restored, autocommit=True) as db:
            fill(db, topic, 500, start=1000)
            db.execute("DELETE FROM t")
            for expected in ({"a": "y"}, None):
                db.execute("SELECT relay.ack(%s)", [token])
                [(token, payload)] = rows(db, "SELECT lease_token, payload FROM relay.receive('pull', 5)")
                assert payload == expected
            db.execute("SELECT relay.ack(%s)", [token])
            wait_drained(db)
            assert states(db) == {"delivered": 1504}
        assert "No problems" in cli("status", url=restored)
        assert "Purged 1,504" in cli("purge", "--queue", "*", "--yes", url=restored)
    assert_complete(kafka, topic, 1501)


def test_a_password_file_is_read_for_each_connection(kafka, topic, start_relay, tmp_path):
    with Postgres() as server:
        url = server.create_database("shop")
        sql(url, "CREATE ROLE runner LOGIN PASSWORD 'first#1'; SELECT relay.grant('run', 'runner')")
        rules = server.data / "pg_hba.conf"
        rules.write_text("host all runner 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
        sql(url, "SELECT pg_reload_conf()")
        (secret := tmp_path / "password").write_text("first#1\n")
        daemon = start_relay(database={"url": server.url("shop", "runner"), "password_file": str(secret)})
        sql(url, "ALTER ROLE runner PASSWORD 'second#2'")
        wait_for(lambda: "lanes.changed" in daemon.log or sql(url, "SELECT 1 FROM relay.relays"))
        sql(url, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'runner'")
        wait_for(lambda: "password authentication failed" in daemon.log)
        secret.write_text("second#2\r\n")
        filled(url, topic, 10)
        drained(url)
    assert "first#1" not in daemon.log
    assert_complete(kafka, topic, 10)


def test_a_relay_waits_for_its_database_and_still_stops_when_told(kafka, topic, start_relay, stack):
    with Postgres() as server:
        url = server.create_database()
        filled(url, topic, 10)
        server.stop()
        relays = [Relay(url, kafka.bootstrap).launch() for _ in range(2)]
        for relay in relays:
            stack.callback(relay.close)
            wait_for(lambda relay=relay: "database.unavailable" in relay.log)
        assert relays[0].stop(10) == 0
        server.start()
        drained(url)
        server.freeze()
        assert relays[1].stop(10) == 0
    assert_complete(kafka, topic, 10)


def test_the_production_sample_verifies_its_database(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "database-ca.pem")
    (tmp_path / "database-password").write_text("unused")
    server = Postgres(ssl="on", ssl_key_file="server.crt")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := server.data / "server.crt")
    os.chown(pem, server.data.stat().st_uid, -1)
    pem.chmod(0o600)
    with server:
        sql(server.url(), "CREATE ROLE relay LOGIN SUPERUSER")
        server.create_database("shop")
        sample = (ROOT / "config/production.yaml").read_text()
        (config := tmp_path / "relay.yaml").write_text(
            sample.replace("db-1.internal,db-2.internal", f"127.0.0.1:{server.port}")
        )
        assert "No problems" in cli("status", "-c", config, SECRETS=str(tmp_path))
        trustme.CA().cert_pem.write_to_path(tmp_path / "database-ca.pem")
        assert "certificate verify failed" in cli("status", "-c", config, SECRETS=str(tmp_path), code=3)
