"""The errors that this package raises. Their texts never hold a password or a payload."""


class RelayError(Exception):
    """The base of them all."""


class ConfigError(RelayError):
    """The configuration has a mistake."""


class SecretError(ConfigError):
    """A file that holds a password or a token cannot be read, perhaps only while it is being replaced."""


class SchemaError(RelayError):
    """The database's schema is missing, or not the version that this release needs."""


class TransactionError(RelayError):
    """A message was sent on a connection that is not in a transaction."""


class MessageError(RelayError, ValueError):
    """A message cannot be sent or read as it is."""


class LeaseLostError(RelayError):
    """The message was acked already, or has gone to another receiver."""


class HandlerTimeoutError(RelayError):
    """A handler took longer than its timeout. It is not raised in the handler, but is what its message fails with."""
