//! A program's class and pattern, from what was observed of one run.

use lockstep_model::{JobResult, JobTotals, RankTotals};
use lockstep_place::{Profile, Recogniser};

/// A run that never reached `MPI_Finalize` is typical only if it lasted this many seconds, as one
/// that met its time limit has. An early crash says nothing.
const LONG_ENOUGH_S: f64 = 60.0;

/// `parts` has what each of the job's nodes observed.
pub fn of(parts: Vec<JobResult>) -> Option<Profile> {
    let (totals, _) = JobTotals::merge(parts.into_iter().map(|part| part.totals).collect());
    of_ranks(&totals.ranks)
}

fn of_ranks(ranks: &[RankTotals]) -> Option<Profile> {
    // A script may run mpirun many times. The run that held most of the nodes' time decides.
    let time = |world: &[RankTotals]| world.iter().map(RankTotals::running_s).sum::<f64>();
    let world =
        ranks.chunk_by(|a, b| a.world == b.world).max_by(|a, b| time(a).total_cmp(&time(b)))?;
    if world.len() < 2 || !world.iter().any(|rank| rank.finalized || rank.wall_s >= LONG_ENOUGH_S) {
        return None;
    }
    let mut job = Recogniser::new(world.iter().map(|rank| rank.rank).max()?.saturating_add(1));
    for rank in world {
        for peer in rank.traffic.iter().flat_map(|traffic| &traffic.peers) {
            job.sent(rank.rank, peer.rank, peer.messages, peer.bytes);
        }
        for (function, calls) in &rank.calls {
            job.called(function, calls.count, calls.bytes.unwrap_or(0));
        }
    }
    let shares = world.iter().map(|rank| rank.mpi_s / rank.running_s());
    Some(job.profile(shares.filter(|share| share.is_finite()).reduce(f64::min)?))
}

#[cfg(test)]
mod tests {
    use lockstep_model::{PeerTraffic, Traffic};

    use super::*;

    /// The comment for a ring of ranks that ran for 10 s, and spent so long in MPI.
    fn comment(mpi_s: &[f64], finalized: bool) -> Option<String> {
        let ranks = (0..).zip(mpi_s).map(|(rank, &seconds)| {
            let next =
                PeerTraffic { rank: (rank + 1) % mpi_s.len() as u32, messages: 9, bytes: 99 };
            let traffic = Some(Traffic { peers: vec![next], ..Traffic::default() });
            RankTotals {
                rank,
                wall_s: 10.0,
                mpi_s: seconds,
                finalized,
                traffic,
                ..RankTotals::default()
            }
        });
        of_ranks(&ranks.collect::<Vec<_>>()).map(|profile| profile.to_string())
    }

    #[test]
    fn waiting_for_one_slow_rank_is_not_communication() {
        assert_eq!(comment(&[5.0, 6.0, 5.0], true).unwrap(), "1:4");
        assert_eq!(comment(&[9.0, 9.0, 0.5], true).unwrap(), "0:4");
    }

    #[test]
    fn a_crash_or_a_lone_rank_teaches_nothing() {
        assert_eq!(
            [comment(&[5.0, 5.0], false), comment(&[5.0], true), comment(&[], true)],
            [None, None, None]
        );
    }
}
