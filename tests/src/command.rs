//! Commands as lists of words, so that they can be nested, and pasted into a shell from a failure
//! report.

use std::fmt::{self, Display};

/// A program and its arguments. Displays as shell text.
#[derive(Clone, Debug, Default, Hash)]
pub struct Cmd(pub(crate) Vec<String>);

/// Makes a [`Cmd`] from values that implement `Display`.
#[macro_export]
macro_rules! cmd {
    ($($word:expr),* $(,)?) => { $crate::Cmd::default()$(.arg(&$word))* };
}

impl Cmd {
    /// Adds one word.
    pub fn arg(mut self, word: impl Display) -> Self {
        self.0.push(word.to_string());
        self
    }

    /// Adds words.
    pub fn args(self, words: impl IntoIterator<Item = impl Display>) -> Self {
        words.into_iter().fold(self, Self::arg)
    }

    /// Appends `inner`, as the command for this one to run.
    pub fn running(self, inner: &Self) -> Self {
        self.args(&inner.0)
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        if self.0.first().is_none_or(|program| program != "env") {
            self.0.insert(0, "env".into());
        }
        self.0.insert(1, format!("{name}={value}"));
        self
    }

    /// A command that runs `script` in a shell and then `exec`s this command.
    pub fn after(&self, script: &str) -> Self {
        cmd!["sh", "-ec", format!("{script}; exec \"$@\""), "sh"].running(self)
    }
}

impl Display for Cmd {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.0.iter().map(|word| {
            let plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
            if !word.is_empty() && word.chars().all(plain) {
                word.clone()
            } else {
                format!("'{}'", word.replace('\'', r"'\''"))
            }
        });
        out.write_str(&words.collect::<Vec<_>>().join(" "))
    }
}
