//! The keys under which a thread's block counts its messages and its call sites.

use crate::function::Function;

/// The receiver of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MessagePeer {
    /// This rank of `MPI_COMM_WORLD`.
    World(u32),
    /// The sender itself, through `MPI_COMM_SELF`.
    Own,
    /// A receiver whose world rank could not be found.
    Untranslated,
}

/// A key of [`ThreadBlock::messages`](crate::ThreadBlock::messages).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Addressee {
    /// A peer, and the [`Function::index`] of the call.
    Known(MessagePeer, u16),
    /// A communicator handle and a rank in it, recorded before the agent had found the library's
    /// communicator layout. The agent translates them later.
    Early(u64, u16),
}

const EARLY: u64 = 1 << 63;

impl Addressee {
    /// An [`Early`](Self::Early) addressee. `None` if the handle or the rank does not fit in a key.
    #[inline(always)]
    pub fn early(communicator: u64, rank: u32) -> Option<Self> {
        (communicator >> 47 | u64::from(rank) >> 16 == 0)
            .then_some(Self::Early(communicator, rank as u16))
    }

    /// The addressee packed into one word for shared memory. Never zero, which marks a free row.
    #[inline(always)]
    pub fn to_key(self) -> u64 {
        match self {
            Self::Early(communicator, rank) => EARLY | communicator << 16 | u64::from(rank),
            Self::Known(peer, function) => {
                let peer = match peer {
                    MessagePeer::World(rank) => 1 << 32 | u64::from(rank),
                    MessagePeer::Own => 2 << 32,
                    MessagePeer::Untranslated => 3 << 32,
                };
                u64::from(function) << 34 | peer
            }
        }
    }

    /// Replaces the function in a packed key.
    #[inline(always)]
    pub(crate) fn key_for(key: u64, function: u64) -> u64 {
        if key & EARLY == 0 { key & ((1 << 34) - 1) | function << 34 } else { key }
    }

    /// The inverse of [`to_key`](Self::to_key).
    #[inline(always)]
    pub fn from_key(key: u64) -> Self {
        if key & EARLY != 0 {
            return Self::Early((key & !EARLY) >> 16, key as u16);
        }
        let peer = match key >> 32 & 3 {
            1 => MessagePeer::World(key as u32),
            2 => MessagePeer::Own,
            _ => MessagePeer::Untranslated,
        };
        Self::Known(peer, (key >> 34) as u16)
    }
}

/// A key of [`ThreadBlock::sites`](crate::ThreadBlock::sites).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallSiteKey {
    /// The MPI function.
    pub function: Function,
    /// The call's return address.
    pub address: u64,
}

impl CallSiteKey {
    /// Packs a call site into one word. Never zero, since no counted function has the index 0.
    #[inline(always)]
    pub(crate) fn key(function: u64, address: u64) -> u64 {
        function << 48 | address & ((1 << 48) - 1)
    }

    /// Unpacks a key. `None` if the key names no function, as when a job has overwritten it.
    pub fn from_key(key: u64) -> Option<Self> {
        let function = Function::from_index((key >> 48) as usize)?;
        Some(Self { function, address: key & ((1 << 48) - 1) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gives_back_what_went_in() {
        let peers = [
            MessagePeer::World(0),
            MessagePeer::World(u32::MAX),
            MessagePeer::Own,
            MessagePeer::Untranslated,
        ];
        let early = Addressee::early(0x7fff_ffff_fff8, 65_535);
        for addressee in peers.map(|peer| Addressee::Known(peer, 40)).into_iter().chain(early) {
            assert_eq!(Addressee::from_key(addressee.to_key()), addressee);
        }
        assert!(early.is_some() && Addressee::early(8, 65_536).is_none());
    }
}
