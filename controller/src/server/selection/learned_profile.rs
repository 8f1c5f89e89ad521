//! Learns a program's communication class and pattern from one observed run.

use lockstep_model::{JobResult, JobTotals, RankTotals, TimeSum};
use lockstep_place::{CommProfile, Recogniser};

/// A run that did not reach `MPI_Finalize` is learned from only if it lasted this many seconds, as
/// one that hit its time limit may have. An early crash is not typical of the program.
const MIN_UNFINISHED_S: f64 = 60.0;

/// The profile of a job that has ended, from each of its nodes' results.
pub fn of(results: Vec<JobResult>) -> Option<CommProfile> {
    let (totals, _) = JobTotals::merge(results.into_iter().map(|result| result.totals).collect());
    of_totals(&totals)
}

fn of_totals(totals: &JobTotals) -> Option<CommProfile> {
    // A script may run mpirun many times. Learn from the world with the most rank time.
    let time = |world: &[RankTotals]| TimeSum::of(world).running_s;
    let world = totals.worlds().max_by(|a, b| time(a).total_cmp(&time(b)))?;
    if world.len() < 2
        || !world.iter().any(|rank| rank.finalized || rank.wall_s >= MIN_UNFINISHED_S)
    {
        return None;
    }
    let mut job = Recogniser::new(world.iter().map(|rank| rank.rank).max()?.saturating_add(1));
    for rank in world {
        for peer in rank.traffic.iter().flat_map(|traffic| &traffic.peers) {
            job.sent(rank.rank, peer.rank, peer.messages, peer.bytes);
        }
        // Rank by rank, and not from the job's summary: a gather's bytes are unknown there as soon
        // as its root uses `MPI_IN_PLACE`, and here the other ranks' bytes still give it weight.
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

    /// The profile, written as a job's comment, of a ring of ranks that ran for 10 s each and spent
    /// `mpi_s` in MPI.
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
        of_totals(&JobTotals { ranks: ranks.collect(), ..JobTotals::default() })
            .map(|profile| profile.to_string())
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
