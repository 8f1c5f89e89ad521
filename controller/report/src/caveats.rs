//! Sentences that tell the reader what is missing from a job's figures.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_model::{RankTotals, Route, Unobserved};
use lockstep_text::figures::{list, percent, seconds};

use crate::report::JobReport;

/// A shorter run has too few samples in any case, which needs no explaining.
const MIN_SAMPLED_S: f64 = 1.0;
/// Less time than this without a rank is only MPI's start and end.
const MIN_WITHOUT_RANKS_S: f64 = 5.0;

impl JobReport {
    /// Why the job has no ranks. `None` if the caveats about unobserved processes already explain
    /// it.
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

    /// How to get the counts that the job lacks. `None` if it lacks none, or there is no better way.
    fn how_to_count(&self) -> Option<String> {
        let lack = match self.probe {
            Some(Route::Sample) => "The sampler counts no calls",
            Some(Route::Pmpi) => return None,
            _ if self.lacks_counts(|_| true) => "Some counts are lower bounds or absent",
            _ => return None,
        };
        Some(format!("{lack}. `--probe pmpi` counts exactly."))
    }

    /// The seconds of the job in which none of its ranks ran, if they are many.
    fn time_without_ranks(&self) -> Option<f64> {
        let span =
            |rank: &RankTotals| rank.start_unix_s().map(|start| (start, start + rank.wall_s));
        let mut spans: Vec<(f64, f64)> = self.ranks.iter().map(span).collect::<Option<_>>()?;
        spans.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut without_s, mut until) = (self.wall_s, spans.first()?.0);
        for (start, end) in spans {
            without_s -= (end - start.max(until)).max(0.0);
            until = until.max(end);
        }
        (without_s >= MIN_WITHOUT_RANKS_S.max(0.1 * self.wall_s)).then_some(without_s)
    }

    /// The job's note, and a sentence for each thing that is missing from its figures.
    pub(crate) fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::from_iter(self.note.clone());
        if self.ranks.is_empty() {
            caveats.extend(self.why_no_ranks());
        }
        let ranks_that = |is: &dyn Fn(&RankTotals) -> bool| {
            let ranks = self.ranks.iter().filter(|rank| is(rank));
            let names: Vec<_> = ranks.map(|rank| self.rank_name(rank)).collect();
            (!names.is_empty()).then(|| list("Rank", &names))
        };
        // Without an exit code the job may still be running, so unfinalized ranks are no fault.
        // Samples alone can miss a short `MPI_Finalize`.
        let is_watched =
            |rank: &RankTotals| self.probe != Some(Route::Sample) && rank.without_probes.is_none();
        let unfinalized = ranks_that(&|rank| !rank.finalized && is_watched(rank));
        if let (Some(ranks), Some(_)) = (unfinalized, self.exit_code) {
            caveats.push(format!("{ranks} ended before MPI_Finalize."));
        }
        if let Some(ranks) = ranks_that(&|rank| rank.partial) {
            caveats.push(format!(
                "{ranks}: observation began late or ended early, so the figures are partial."
            ));
        }
        if let Some(ranks) = ranks_that(&|rank| rank.gap_s.is_some()) {
            let gap_s = self.ranks.iter().filter_map(|rank| rank.gap_s).fold(0.0, f64::max);
            caveats.push(format!(
                "{ranks}: an agent restarted and missed {}, for which the rest stands. Functions are \
                 those after the restart.",
                seconds(gap_s)
            ));
        }
        for cause in BTreeSet::from_iter(self.ranks.iter().filter_map(|rank| rank.without_probes)) {
            caveats.extend(ranks_that(&|rank| rank.without_probes == Some(cause)).map(|ranks| {
                format!("{ranks}: the sampler stood in for probes, because {}.", cause.reason())
            }));
        }
        caveats.extend(self.time_without_ranks().map(|without_s| {
            let (without, all) = (seconds(without_s), seconds(self.wall_s));
            format!("No MPI rank ran for {without} of the job's {all}, which the shares leave out.")
        }));
        caveats.extend(self.how_to_count());
        if self.summary.time.is_too_unknown() {
            caveats.push(format!(
                "The sampler could not place about {} of the time, so compute, MPI and the \
                 efficiencies can all be higher than shown.",
                percent(self.summary.time.unknown_share())
            ));
        } else if self.hides_useful_time() && self.summary.is_scavenger() {
            caveats.push("A thread that gives way to other jobs gets no samples, so much of the time is unknown.".into());
        } else if self.hides_useful_time() && self.summary.wall_s >= MIN_SAMPLED_S {
            let or = match self.probe {
                Some(Route::Pmpi) => {
                    ", or perf events are forbidden (kernel.perf_event_paranoid is above 2)"
                }
                _ => "",
            };
            caveats.push(format!(
                "Much of the threads' time could not be sampled, and is not counted as useful. \
                 Threads may have lived for under half a second, or spun in an OpenMP runtime inside \
                 a stripped program{or}."
            ));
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
        if let (unseen @ 1.., Some(size)) = (self.summary.unseen_ranks, self.world_size) {
            let size = (size as usize).max(unseen + self.ranks.len());
            caveats.push(format!(
                "The figures leave out {unseen} of {size} ranks, which ran on other machines or \
                 ended before MPI_Init returned."
            ));
        }
        caveats
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::assembly::SlurmRun;

    #[test]
    fn the_time_between_steps_is_named() {
        let step = |started_at| lockstep_model::JobTotals {
            ranks: vec![RankTotals {
                started_at: Some(started_at),
                wall_s: 2.0,
                ..Default::default()
            }],
            ..Default::default()
        };
        let parts = [100.0, 101.0, 110.0].map(step).into();
        let job =
            JobReport::of_slurm_job(SlurmRun { wall_s: Some(16.0), parts, ..Default::default() });
        assert_eq!(job.time_without_ranks(), Some(11.0));
    }
}
