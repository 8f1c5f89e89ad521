//! How a job asks to be scheduled: `--interactive` and `--stop-with`, or their variables.

use std::fmt;
use std::str::FromStr;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

/// How a job is stopped at the end of its turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopWith {
    /// The job is frozen without notice.
    #[default]
    Freeze,
    /// The job gets the signal with this number, and is frozen after a grace period.
    Signal(i32),
    /// The job is never frozen, and runs beside the others.
    Never,
}

impl FromStr for StopWith {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = match (text, text.strip_prefix("signal:")) {
            ("freeze", _) => return Ok(Self::Freeze),
            ("never", _) => return Ok(Self::Never),
            (_, Some(name)) => name.to_ascii_uppercase(),
            (_, None) => return Err("expected freeze, signal:NAME or never".into()),
        };
        match format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse() {
            Ok(signal @ (Signal::SIGKILL | Signal::SIGSTOP)) => {
                Err(format!("a job cannot catch {signal}; use another, such as signal:USR1"))
            }
            Ok(signal) => Ok(Self::Signal(signal as i32)),
            Err(_) => Err("expected a signal's name, as in signal:USR1".into()),
        }
    }
}

impl fmt::Display for StopWith {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Freeze => f.write_str("freeze"),
            Self::Never => f.write_str("never"),
            Self::Signal(number) => match Signal::try_from(number) {
                Ok(signal) => write!(f, "signal:{}", signal.as_str().trim_start_matches("SIG")),
                Err(_) => write!(f, "signal:{number}"),
            },
        }
    }
}

/// How a job asks to be scheduled, according to one source: its flags or its environment. A field
/// that is `None` is left to a weaker source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    /// Whether the job runs as soon as it has work, ahead of its turn.
    pub interactive: Option<bool>,
    /// How the job is stopped at the end of its turn.
    pub stop_with: Option<StopWith>,
}

impl Description {
    /// Reads the `LOCKSTEP_` variables through `get`. An empty one counts as unset.
    pub fn from_environment(get: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        fn read<T>(
            get: impl Fn(&str) -> Option<String>,
            name: &str,
            parse: impl Fn(&str) -> Result<T, String>,
        ) -> Result<Option<T>, String> {
            let Some(value) = get(name).filter(|value| !value.is_empty()) else { return Ok(None) };
            parse(&value).map(Some).map_err(|cause| format!("{name}={value:?}: {cause}"))
        }
        let flag = |value: &str| match value {
            "1" => Ok(true),
            "0" => Ok(false),
            _ => Err("expected 1 or 0".into()),
        };
        Ok(Self {
            interactive: read(&get, "LOCKSTEP_INTERACTIVE", flag)?,
            stop_with: read(&get, "LOCKSTEP_STOP_WITH", str::parse)?,
        })
    }

    /// Fills the unset fields from `weaker`.
    pub fn or(self, weaker: Self) -> Self {
        Self {
            interactive: self.interactive.or(weaker.interactive),
            stop_with: self.stop_with.or(weaker.stop_with),
        }
    }

    /// Whether the job is interactive. By default it is not.
    pub fn is_interactive(self) -> bool {
        self.interactive == Some(true)
    }

    /// How the job is stopped. By default it is frozen without notice.
    pub fn stop(self) -> StopWith {
        self.stop_with.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_has_several_spellings_and_must_be_catchable() {
        for text in ["signal:USR1", "signal:SIGUSR1", "signal:usr1"] {
            assert_eq!(text.parse::<StopWith>().unwrap().to_string(), "signal:USR1");
        }
        for text in ["", "stop", "signal", "signal:", "signal:10", "signal:KILL", "signal:STOP"] {
            assert!(text.parse::<StopWith>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_bad_variable_is_named() {
        let error = Description::from_environment(|_| Some("yes".into())).unwrap_err();
        assert_eq!(error, r#"LOCKSTEP_INTERACTIVE="yes": expected 1 or 0"#);
        assert_eq!(Description::from_environment(|_| Some("".into())), Ok(Description::default()));
    }
}
