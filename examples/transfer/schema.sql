CREATE TABLE accounts (
    id integer PRIMARY KEY,
    balance numeric(14, 2) NOT NULL CHECK (balance >= 0),
    is_open boolean NOT NULL DEFAULT true
);

-- Money that this bank sends. It is in no account while the status is in_progress.
CREATE TABLE transfers (
    request_id text PRIMARY KEY,
    payer integer NOT NULL REFERENCES accounts,
    amount numeric(14, 2) NOT NULL CHECK (amount > 0),
    status text NOT NULL CHECK (status IN ('declined', 'in_progress', 'completed', 'refunded'))
);

-- Money that this bank was asked to credit, and what it answered.
CREATE TABLE credits (
    from_bank text,
    request_id text,
    payee integer NOT NULL,
    amount numeric(14, 2) NOT NULL,
    accepted boolean NOT NULL,
    PRIMARY KEY (from_bank, request_id)
);
