//! A rank in more detail: whom it sends to, where it calls from, and how its time went by.
//!
//! Each part has a fixed greatest size, however long or large the job is.

use serde::{Deserialize, Serialize};

use crate::accuracy::Accuracy;

/// Some messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Flow {
    /// How many.
    pub messages: u64,
    /// The bytes in those whose size is known.
    pub bytes: u64,
}

/// What a rank sent to one other, or to itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerTraffic {
    /// The receiver's rank in the sender's `MPI_COMM_WORLD`.
    pub rank: u32,
    /// How many messages.
    pub messages: u64,
    /// The bytes in those whose size is known.
    pub bytes: u64,
}

/// A rank's point-to-point messages. Collectives are not in it: their routes are the library's own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// Of the figures in `peers`. It is `Incomplete` unless the last three fields are zero.
    pub accuracy: Accuracy,
    /// In order of rank, and at most [`MAX_PEERS`](Self::MAX_PEERS).
    pub peers: Vec<PeerTraffic>,
    /// Sent to receivers whose world rank is not known.
    pub untranslated: Flow,
    /// Sent to receivers for which there was no room.
    pub overflow: Flow,
    /// Messages, counted in any of the above, whose size is not known.
    pub unsized_messages: u64,
}

impl Traffic {
    /// The most peers of one rank.
    pub const MAX_PEERS: usize = 256;
}

/// A place in the program that calls MPI.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallSite {
    /// What it calls, such as `MPI_Send`.
    pub function: String,
    /// The base name of the program or library that it is in, if that could be found.
    pub object: Option<String>,
    /// Where the call returns to, as `addr2line` takes it for that file, and so the same in every
    /// rank. Without an `object` it is an address in the process.
    pub offset: u64,
    /// The calling function, if the file has symbols.
    pub caller: Option<String>,
    /// The source file, if the file has debug information.
    pub file: Option<String>,
    /// The line in it.
    pub line: Option<u32>,
    /// Calls made from here, where all were counted.
    pub count: Option<u64>,
    /// Seconds inside them, without frozen time.
    pub time_s: f64,
    /// Of `time_s`.
    pub accuracy: Accuracy,
}

impl CallSite {
    /// The most sites of one rank: those with the most time.
    pub const MAX: usize = 16;
}

/// A rank's time in equal steps, which double in length when there would be too many.
///
/// The lists have one entry a step, in percent of that step. The rest of 100 is the program's own
/// time. The last step ends with the rank, so it can be short.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PhaseSeries {
    /// `Estimated` where samples stood in for probes, and `Incomplete` if it began late.
    pub accuracy: Accuracy,
    /// When the first step began, in seconds since 1970 by its machine's clock.
    pub start_unix_s: f64,
    /// The length of a step: a power of two, so that any two ranks' steps nest.
    pub step_s: f64,
    /// In sends, receives, waits, tests and one-sided calls.
    pub point_to_point: Vec<u8>,
    /// In collectives, and in making communicators and windows.
    pub collective: Vec<u8>,
    /// In MPI-IO.
    pub io: Vec<u8>,
    /// Frozen for other jobs' slices or by suspension.
    pub frozen: Vec<u8>,
}

impl PhaseSeries {
    /// The most steps.
    pub const MAX_STEPS: usize = 64;
}
