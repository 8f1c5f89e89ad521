//! The URLs of an access schema.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A site's batch system, which RADICAL-Pilot calls its local resource management system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Lrms {
    /// There is none: processes are started directly.
    Fork,
    /// Slurm.
    Slurm,
    /// PBS Pro or Torque.
    Pbs,
}

impl fmt::Display for Lrms {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

/// A machine that ssh reaches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SshTarget {
    /// `HOST` or `USER@HOST`. It never starts with `-`, so ssh cannot take it for an option.
    pub destination: String,
    /// The port, if the URL gives one.
    pub port: Option<u16>,
}

impl SshTarget {
    fn parse(authority: &str) -> Option<Self> {
        let (destination, port) = match authority.rsplit_once(':') {
            Some((destination, port)) => (destination, Some(port.parse().ok()?)),
            None => (authority, None),
        };
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
        };
        destination
            .splitn(2, '@')
            .all(is_word)
            .then(|| Self { destination: destination.into(), port })
    }
}

/// The scheme in lower case, and the authority, of a URL whose path is empty or `/`.
fn split(url: &str) -> Option<(String, &str)> {
    let (scheme, rest) = url.split_once("://")?;
    Some((scheme.to_ascii_lowercase(), rest.strip_suffix('/').unwrap_or(rest)))
}

/// Where batch jobs are submitted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobManager {
    /// The batch system.
    pub lrms: Lrms,
    /// `None` for this machine.
    pub remote: Option<SshTarget>,
}

impl FromStr for JobManager {
    type Err = String;

    fn from_str(url: &str) -> Result<Self, String> {
        let manager = split(url).and_then(|(scheme, authority)| match (&*scheme, authority) {
            ("fork", "" | "localhost") => Some(Self { lrms: Lrms::Fork, remote: None }),
            ("slurm", "" | "localhost") => Some(Self { lrms: Lrms::Slurm, remote: None }),
            ("slurm+ssh", _) => {
                Some(Self { lrms: Lrms::Slurm, remote: Some(SshTarget::parse(authority)?) })
            }
            _ => None,
        });
        let forms = "fork://localhost/, slurm://localhost/ or slurm+ssh://[USER@]HOST[:PORT]/";
        manager.ok_or_else(|| format!("expected {forms}"))
    }
}

/// How files reach the site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileSystem {
    /// The site sees our files, under the same paths.
    Shared,
    /// Files are copied to this machine of the site.
    Sftp(SshTarget),
}

impl FromStr for FileSystem {
    type Err = String;

    fn from_str(url: &str) -> Result<Self, String> {
        let files = split(url).and_then(|(scheme, authority)| match (&*scheme, authority) {
            ("file", "" | "localhost") => Some(Self::Shared),
            ("sftp", _) => SshTarget::parse(authority).map(Self::Sftp),
            _ => None,
        });
        files.ok_or_else(|| "expected file:/// or sftp://[USER@]HOST[:PORT]/".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_has_a_destination_and_perhaps_a_port() {
        let remote = SshTarget { destination: "ada@otter.example".into(), port: Some(2222) };
        let manager: JobManager = "SLURM+ssh://ada@otter.example:2222/".parse().unwrap();
        assert_eq!(manager, JobManager { lrms: Lrms::Slurm, remote: Some(remote) });
    }

    #[test]
    fn what_ssh_would_misread_is_refused() {
        for host in ["", "-oProxyCommand=x", "a@-b", "a b", "a:b", "a/path", "a@b@c"] {
            assert!(format!("sftp://{host}/").parse::<FileSystem>().is_err(), "{host}");
        }
        assert!("slurm://elsewhere/".parse::<JobManager>().is_err());
    }
}
