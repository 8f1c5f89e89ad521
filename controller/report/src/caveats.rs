//! What the ranks' figures add up to. It is pure, and shared by the advice and by every format.

use std::collections::BTreeMap;

use lockstep_model::{Accuracy, RankTotals, Unobserved};
use lockstep_text::figures::list;
use nix::sys::signal::Signal;

use crate::report::JobReport;

impl JobReport {
    /// Of its times and efficiencies.
    pub fn ratio_accuracy(&self) -> Accuracy {
        Accuracy::exact_if(self.exact)
    }

    pub fn worlds(&self) -> impl Iterator<Item = &[RankTotals]> {
        self.ranks.chunk_by(|a, b| a.world == b.world)
    }

    pub fn sum(&self, figure: impl Fn(&RankTotals) -> f64) -> f64 {
        self.ranks.iter().fold(0.0, |sum, rank| sum + figure(rank))
    }

    /// Such as `exit 0` or `killed by SIGKILL`, if that is known.
    pub fn ending(&self) -> Option<String> {
        match self.signal.map(|number| (number, Signal::try_from(i32::from(number)))) {
            Some((_, Ok(name))) => Some(format!("killed by {name}")),
            Some((number, Err(_))) => Some(format!("killed by signal {number}")),
            None => self.exit_code.map(|code| format!("exit {code}")),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.exit_code > Some(0)
    }

    /// The rank that the others waited for, and the mean useful time of its world.
    pub fn slowest(&self) -> Option<(&RankTotals, f64)> {
        let with_mean = self.worlds().filter(|world| world.len() > 1).flat_map(|world| {
            let mean = world.iter().map(RankTotals::useful_s).sum::<f64>() / world.len() as f64;
            world.iter().map(move |rank| (rank, mean))
        });
        let slowest = with_mean.max_by(|a, b| a.0.useful_s().total_cmp(&b.0.useful_s()));
        slowest.filter(|(_, mean)| *mean > 0.0)
    }

    /// A rank's number, with its world if the job has several.
    pub fn rank_name(&self, rank: &RankTotals) -> String {
        let world = |rank: Option<&RankTotals>| rank.map(|rank| rank.world);
        if world(self.ranks.first()) == world(self.ranks.last()) {
            return rank.rank.to_string();
        }
        format!("{} (world {})", rank.rank, rank.world)
    }

    /// `None` if the unobserved processes say it all.
    fn why_no_ranks(&self) -> Option<String> {
        let failure = match (self.signal, self.exit_code) {
            (Some(signal), _) => Some(format!("the command was ended by signal {signal}")),
            (None, Some(code @ 1..)) => Some(format!("the command failed, with exit code {code}")),
            _ => None,
        };
        let remote = self.unobserved.iter().find(|it| it.cause == Unobserved::ELSEWHERE);
        let reason = match (failure, remote) {
            (Some(failure), Some(_)) => format!("{failure}, and any ranks ran elsewhere"),
            (Some(failure), None) => failure,
            (None, Some(launcher)) => launcher.reason.clone(),
            (None, None) if !self.unobserved.is_empty() => return None,
            (None, None) if self.exit_code.is_none() => "none has started so far".into(),
            (None, None) => {
                "nothing was seen to call MPI_Init, so it is probably not an MPI program".into()
            }
        };
        Some(format!("No MPI ranks were seen: {reason}."))
    }

    /// Whatever is missing from the figures, in sentences.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::from_iter(self.note.clone());
        caveats.extend(self.ranks.is_empty().then(|| self.why_no_ranks()).flatten());
        let ranks_that = |is: fn(&RankTotals) -> bool| {
            let ranks = self.ranks.iter().filter(|rank| is(rank));
            let names: Vec<_> = ranks.map(|rank| self.rank_name(rank)).collect();
            (!names.is_empty()).then(|| list("Rank", &names))
        };
        // The ranks of a job with no exit code may still be running.
        if let (Some(ranks), Some(_)) = (ranks_that(|rank| !rank.finalized), self.exit_code) {
            caveats.push(format!("{ranks} ended before MPI_Finalize."));
        }
        if let Some(ranks) = ranks_that(|rank| rank.partial) {
            caveats.push(format!("{ranks}: observation began late, so the figures are partial."));
        }
        let mut reasons = BTreeMap::new();
        for process in self.unobserved.iter().filter(|it| it.cause != Unobserved::ELSEWHERE) {
            reasons.entry(&process.cause).or_insert((0, &process.reason)).0 += 1;
        }
        for (count, reason) in reasons.into_values() {
            caveats.push(match count {
                1 => format!("1 process was not observed: {reason}"),
                _ => format!("{count} processes were not observed. Of the first: {reason}"),
            });
        }
        if let (unseen @ 1.., Some(size)) = (self.unseen_ranks(), self.world_size) {
            caveats.push(format!(
                "The figures leave out {unseen} of {size} ranks, which ran on other machines or \
                 ended before MPI_Init returned."
            ));
        }
        caveats
    }
}
