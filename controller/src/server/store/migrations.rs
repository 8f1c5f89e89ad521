//! Creates the store's tables, and upgrades a store that an earlier release wrote.

use anyhow::{Context, Result, ensure};
use lockstep_sys::random;
use rusqlite::{Connection, Transaction, TransactionBehavior};

/// Entry N takes the schema from version N to N + 1. A released entry must never change.
const MIGRATIONS: [fn(&Transaction) -> Result<()>; 2] = [to_version_1, to_version_2];

/// Brings the schema to the latest version in one transaction, so a failure changes nothing.
pub(super) fn upgrade(database: &mut Connection) -> Result<()> {
    let transaction = database.transaction_with_behavior(TransactionBehavior::Exclusive)?;
    let found: usize = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let latest = MIGRATIONS.len();
    ensure!(found <= latest, "its schema is version {found}, and this release knows only {latest}");
    for (version, migrate) in (1_usize..).zip(MIGRATIONS).skip(found) {
        migrate(&transaction).with_context(|| format!("cannot upgrade it to version {version}"))?;
        transaction.pragma_update(None, "user_version", version)?;
    }
    Ok(transaction.commit()?)
}

fn to_version_1(transaction: &Transaction) -> Result<()> {
    transaction.execute_batch("
        CREATE TABLE cluster (id INTEGER NOT NULL, last_job INTEGER NOT NULL);
        CREATE TABLE nodes (name TEXT PRIMARY KEY, record TEXT NOT NULL);
        CREATE TABLE jobs (id INTEGER PRIMARY KEY, uid INTEGER NOT NULL, ended_at REAL, record TEXT NOT NULL);
        CREATE INDEX jobs_by_end ON jobs (ended_at);
        CREATE TABLE scripts (job INTEGER PRIMARY KEY, script TEXT NOT NULL);
        CREATE TABLE results (
            job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
            attempt INTEGER NOT NULL, node TEXT NOT NULL, result TEXT NOT NULL,
            PRIMARY KEY (job, attempt, node));
        CREATE TABLE habits (
            uid INTEGER NOT NULL, program TEXT NOT NULL, profile TEXT NOT NULL,
            job INTEGER NOT NULL UNIQUE REFERENCES jobs ON DELETE CASCADE,
            PRIMARY KEY (uid, program));")?;
    // SQLite's integers are signed, so the store's random id has 63 bits.
    transaction.execute("INSERT INTO cluster VALUES (?, 0)", [random() >> 1])?;
    Ok(())
}

fn to_version_2(transaction: &Transaction) -> Result<()> {
    transaction.execute_batch("ALTER TABLE habits RENAME TO learned_profiles")?;
    Ok(())
}
