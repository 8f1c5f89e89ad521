//! What a pilot does once it has its nodes.

use std::time::Duration;

/// A pilot's work, and when it stops.
pub struct PilotSpec {
    /// The pilot's own time limit. The allocation's limit applies as well.
    pub time: Option<Duration>,
    /// How long before the limit to stop.
    pub margin: Duration,
    /// How long the queue may be empty before the pilot ends.
    pub idle: Option<Duration>,
    /// The directory for the queue and the logs, if the user chose one.
    pub dir: Option<String>,
    /// `farm` with its arguments, or a program that submits jobs, or nothing.
    pub work: Vec<String>,
}

impl PilotSpec {
    /// The arguments of `lockstep farm`, if that is the work.
    pub fn farm(&self) -> Option<&[String]> {
        match &self.work[..] {
            [program, farm, rest @ ..] if program == "lockstep" && farm == "farm" => Some(rest),
            [farm, rest @ ..] if farm == "farm" => Some(rest),
            _ => None,
        }
    }
}
