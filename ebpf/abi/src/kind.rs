//! The classes of MPI functions by which phases and histograms are kept.

/// What a function does, as far as phases and histograms care.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum CallKind {
    /// Blocking sends and exchanges.
    Send,
    /// Blocking receives and probes.
    Receive,
    /// Point-to-point calls that only start or prepare a transfer.
    Post,
    /// Blocking completion of requests.
    Wait,
    /// Tests and non-blocking probes.
    Poll,
    /// Blocking collectives.
    Collective,
    /// Non-blocking and persistent collectives.
    PostCollective,
    /// One-sided access and its synchronisation.
    OneSided,
    /// MPI-IO.
    Io,
    /// Creating and freeing communicators and windows.
    Setup,
    /// Calls that make a process a rank when they return. They are not counted.
    Init,
    /// Calls that end a rank when they begin. They are not counted.
    Finalize,
}

impl CallKind {
    /// The kinds whose calls are counted, in the order of their discriminants.
    pub const COUNTED: [Self; 10] = [
        Self::Send,
        Self::Receive,
        Self::Post,
        Self::Wait,
        Self::Poll,
        Self::Collective,
        Self::PostCollective,
        Self::OneSided,
        Self::Io,
        Self::Setup,
    ];

    /// The name used in reports and metric labels.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Receive => "receive",
            Self::Post => "post",
            Self::Wait => "wait",
            Self::Poll => "poll",
            Self::Collective => "collective",
            Self::PostCollective => "post_collective",
            Self::OneSided => "one_sided",
            Self::Io => "io",
            Self::Setup => "setup",
            Self::Init => "init",
            Self::Finalize => "finalize",
        }
    }

    /// Whether calls of this kind begin or end a rank.
    pub const fn is_lifecycle(self) -> bool {
        matches!(self, Self::Init | Self::Finalize)
    }
}
