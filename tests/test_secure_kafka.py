"""Two brokers with TLS, SASL and ACLs. Clients on the plain listener are the administrator."""

import base64
import json
import time

import pytest
import trustme
from confluent_kafka import murmur2
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization

from helpers import QUICK, assert_complete, cli, fill, one, rows, states, wait_drained
from relay.kafka import settings
from stack.kafka import Kafka
from stack.process import wait_for
from stack.proxy import Proxy

ROUTE = {"queue": "*", "retry": QUICK | {"max_attempts": 1}}


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "broker.pem").write_bytes(pkcs8 + certificate.cert_chain_pems[0].bytes())
    authority.cert_pem.write_to_path(folder / "ca.pem")
    security = "org.apache.kafka.common.security"
    broker = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "broker.pem",
        "listener.name.secure.sasl.enabled.mechanisms": "SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.secure.scram-sha-512.sasl.jaas.config": f"{security}.scram.ScramLoginModule required;",
        "listener.name.secure.oauthbearer.sasl.jaas.config": f"{security}.oauthbearer.OAuthBearerLoginModule required "
        'unsecuredLoginStringClaim_sub="broker";',
        "listener.name.proxied.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.proxied.oauthbearer.sasl.jaas.config": f"{security}.oauthbearer.OAuthBearerLoginModule required "
        'unsecuredLoginStringClaim_sub="broker";',
        "listener.name.secure.oauthbearer.connections.max.reauth.ms": 2000,
    }
    with Kafka(2, broker, {"SECURE": "SASL_SSL", "PROXIED": "SASL_PLAINTEXT"}) as cluster:
        cluster.secure = {
            "bootstrap.servers": f"127.0.0.1:{cluster.brokers[0].ports['SECURE']}",
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(folder / "ca.pem"),
        }
        yield cluster


def allow(kafka, user, name, *operations, kind=ResourceType.TOPIC):
    where = (kind, name, ResourcePatternType.LITERAL if kind is ResourceType.TOPIC else ResourcePatternType.PREFIXED)
    rules = [AclBinding(*where, f"User:{user}", "*", operation, AclPermissionType.ALLOW) for operation in operations]
    for future in kafka.admin.create_acls(rules).values():
        future.result()


def set_password(kafka, user, password):
    change = UserScramCredentialUpsertion(
        user, ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096), password.encode()
    )
    kafka.admin.alter_user_scram_credentials([change])[user].result()


def wait_error(db, queue, text):
    statement = "SELECT count(*) FROM relay.messages WHERE queue = %s AND last_error ILIKE %s"
    wait_for(lambda: one(db, statement, queue, f"%{text}%"), f"{text!r} in last_error")


def test_scram_over_tls_with_only_write_and_describe(db, kafka, start_relay, tmp_path):
    allowed, hidden, read_only = (kafka.create_topic() for _ in range(3))
    set_password(kafka, "relay", "right one")
    allow(kafka, "relay", allowed, AclOperation.WRITE, AclOperation.DESCRIBE)
    allow(kafka, "relay", read_only, AclOperation.DESCRIBE)
    (secret := tmp_path / "password").write_text("wrong one\n")
    scram = {"sasl.mechanism": "SCRAM-SHA-512", "sasl.username": "relay", "sasl.password.file": str(secret)}
    for topic in (allowed, hidden, read_only):
        fill(db, topic, 100)
    daemon = start_relay(ROUTE, kafka=kafka.secure | scram)
    wait_error(db, allowed, "authentication")

    secret.write_text("right one\n")
    wait_drained(db, left=200)
    for topic in (hidden, read_only):
        wait_error(db, topic, "authorization failed")
        allow(kafka, "relay", topic, AclOperation.WRITE, AclOperation.DESCRIBE)
    wait_drained(db)
    for topic in (allowed, hidden, read_only):
        assert_complete(kafka, topic, 100)
    assert " one" not in daemon.log


def as_user(kafka, user):
    set_password(kafka, user, "password")
    return kafka.secure | {"sasl.mechanism": "SCRAM-SHA-512", "sasl.username": user, "sasl.password": "password"}


def test_the_least_rights_for_exactly_once_are_named_one_by_one(db, kafka, start_relay):
    topic = kafka.create_topic(config={"cleanup.policy": "compact"})
    allow(kafka, "once", topic, AclOperation.WRITE, AclOperation.DESCRIBE_CONFIGS)
    fill(db, topic, 100)
    daemon = start_relay(ROUTE, kafka=as_user(kafka, "once") | {"transactional.id.prefix": "shop."})
    for named, name, operation, kind in (
        (
            "Write on transactional ids that start with shop.",
            "shop.",
            AclOperation.WRITE,
            ResourceType.TRANSACTIONAL_ID,
        ),
        ("Read on groups that start with shop.", "shop.", AclOperation.READ, ResourceType.GROUP),
        ("needs Write and Read on it", topic, AclOperation.READ, ResourceType.TOPIC),
    ):
        wait_error(db, topic, named)
        assert named in cli("check", "-c", daemon.config, code=1, COLUMNS="400")
        allow(kafka, "once", name, operation, kind=kind)
    wait_drained(db)
    cli("check", "-c", daemon.config)
    assert_complete(kafka, topic, 100)


def test_a_topic_whose_settings_may_not_be_read_is_published_at_least_once(db, url, kafka, start_relay):
    topic = kafka.create_topic(config={"cleanup.policy": "compact"})
    allow(kafka, "blind", topic, AclOperation.WRITE)
    fill(db, topic, 100)
    daemon = start_relay(ROUTE, kafka=as_user(kafka, "blind"))
    wait_drained(db)
    assert kafka.count(topic) == 100
    assert "lacks DescribeConfigs" in cli("status", url=url, COLUMNS="400")
    assert "lacks DescribeConfigs" in cli("check", "-c", daemon.config, COLUMNS="400")


@pytest.fixture
def issue(tmp_path):
    def issue(user, seconds):
        parts = ({"alg": "none"}, {"sub": user, "iat": time.time() - 1, "exp": time.time() + seconds})
        token = b".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in parts)
        (tmp_path / "next").write_bytes(token + b".\n")
        (tmp_path / "next").replace(tmp_path / "token")

    return issue


class Listening(Proxy):
    heard = b""

    async def _requests(self, client, _):
        async for data in self._chunks(client):
            self.heard += data
            yield data


def test_oauth_extensions_go_with_a_token_from_a_file(db, kafka, start_relay, issue, stack, tmp_path):
    topic = kafka.create_topic(on=[1])
    issue("pooled", 600)
    allow(kafka, "pooled", topic, AclOperation.WRITE, AclOperation.DESCRIBE)
    proxy, _ = (stack.enter_context(Listening(each.ports["PROXIED"], each.proxy_port)) for each in kafka.brokers)
    oauth = {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.oauthbearer.token.file": str(tmp_path / "token"),
        "sasl.oauthbearer.extensions": "logicalCluster=lkc-1, identityPoolId=pool-a=b",
    }
    fill(db, topic, 10)
    daemon = start_relay(ROUTE, bootstrap=f"127.0.0.1:{proxy.port}", kafka=oauth)
    wait_drained(db)
    extensions = b"\x01logicalCluster=lkc-1\x01identityPoolId=pool-a=b\x01"
    assert proxy.heard.count(extensions) == proxy.heard.count(b"auth=Bearer") > 0

    (tmp_path / "token").unlink()
    missing = "token cannot be read: No such file"
    wait_for(lambda: missing in one(db, "SELECT relay.status()::text"), "status to name the file", every=0.2)
    assert f"kafka.sasl.oauthbearer.token.file: the secret file {tmp_path}/{missing}" in cli(
        "run", "-c", daemon.config, code=2
    )
    issue("pooled", 600)
    fill(db, topic, 10, start=10)
    wait_drained(db)
    assert_complete(kafka, topic, 20, duplicates=True)


@pytest.mark.parametrize(
    ("token", "extensions", "name", "cause"),
    [
        ("\n", "", "token.file", "is empty"),
        *(("t", wrong, "extensions", "name=value pairs") for wrong in ("lkc-1", "a=1,b", "auth=1", "a_b=1")),
    ],
)
def test_a_mistake_in_the_oauth_settings_is_named(token, extensions, name, cause, tmp_path):
    (file := tmp_path / "token").write_text(token)
    oauth = {"sasl.oauthbearer.token.file": str(file), "sasl.oauthbearer.extensions": extensions}
    place, problem = settings.problem({"bootstrap.servers": "127.0.0.1:1"} | oauth)
    assert (place, cause in problem) == (f"sasl.oauthbearer.{name}", True)


def test_an_oauth_token_is_refreshed_while_idle(db, kafka, topic, start_relay, issue, tmp_path):
    issue("nobody", 8)
    allow(kafka, "renewed", topic, AclOperation.WRITE, AclOperation.DESCRIBE)
    start_relay(ROUTE, kafka=kafka.secure | {"sasl.oauthbearer.token.file": str(tmp_path / "token")})
    wait_for(lambda: one(db, "SELECT count(*) FROM relay.relays"))
    time.sleep(1)
    issue("renewed", 600)
    time.sleep(9)  # the first token expires while there is nothing to send
    fill(db, topic, 10)
    wait_drained(db)
    assert one(db, "SELECT max(attempts) FROM relay.messages") == 0
    assert_complete(kafka, topic, 10)


def test_the_msk_token_comes_from_the_aws_signer_with_its_expiry_in_seconds(monkeypatch):
    for name, value in {
        "ACCESS_KEY_ID": "example",
        "SECRET_ACCESS_KEY": "example",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    producer = settings.producer_settings({"bootstrap.servers": "127.0.0.1:1", "aws.msk.iam.region": "eu-west-1"})
    token, expires_at = producer["oauth_cb"]("")  # signing is local
    assert b"kafka-cluster%3AConnect" in base64.urlsafe_b64decode(token + "==")
    assert 800 < expires_at - time.time() <= 900
    assert (producer["security.protocol"], producer["sasl.mechanisms"]) == ("SASL_SSL", "OAUTHBEARER")


def test_an_offline_partition_holds_only_its_own_messages(db, kafka, start_relay):
    topic = kafka.create_topic(on=[1, 2])
    daemon = start_relay(ROUTE)
    fill(db, topic, 100)
    wait_drained(db)
    kafka.brokers[1].kill()
    try:
        fill(db, topic, 200_000, start=100)
        fill(db, topic, 1000, keys=0, start=200_100)
        down = {f"k{n}" for n in range(100) if murmur2(f"k{n}".encode(), 2) == 1}
        wait_for(lambda: {key for (key,) in rows(db, "SELECT DISTINCT key FROM relay.outbox")} == down, every=0.5)
        wait_for(lambda: one(db, "SELECT count(*) FROM relay.outbox WHERE last_error LIKE '%%1 is offline%%'"))
        assert "dead" not in states(db)
    finally:
        kafka.brokers[1].start()
    wait_drained(db)
    assert daemon.peak_mib() < 100
    assert_complete(kafka, topic, 201_100, duplicates=True)
