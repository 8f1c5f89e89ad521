//! A job's figures and their accuracy, worked out from its ranks' totals.
//!
//! Reports, `top`, metrics and job listings show these figures, and work out none of their own.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::accuracy::Accuracy;
use crate::core_time::TimePart;
use crate::efficiency::Efficiency;
use crate::job_cores::JobCores;
use crate::lending::Lending;
use crate::sums::{FunctionSum, TimeSum, by_function};
use crate::totals::{JobTotals, Phase, RankTotals};

/// A rank is a straggler if its share of computing time exceeds the other ranks' mean by this much.
const STRAGGLER_LEAD: f64 = 0.05;

/// Which of a job's nodes some totals come from. It decides which ranks count as missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeCoverage {
    /// One node, whose figures claim nothing about ranks on other nodes, as in an agent's metrics.
    Local,
    /// Every node, so every rank of `MPI_COMM_WORLD` should be present.
    All,
    /// A node did not report, or the nodes' worlds could not be matched up. Ranks may be missing.
    Uncertain,
}

/// A job's figures, over all the ranks that were observed.
#[derive(Clone, Debug, PartialEq)]
pub struct JobSummary {
    /// The accuracy of `time`. Shares and efficiencies have its [`Accuracy::of_ratio`].
    pub accuracy: Accuracy,
    /// The number of ranks observed.
    pub ranks: usize,
    /// The number of those ranks whose observation began late.
    pub partial_ranks: usize,
    /// The number of ranks that no node saw, not even as unobserved.
    pub unseen_ranks: usize,
    /// Whether other nodes have ranks too. A part is never judged: it has no efficiency, no
    /// straggler and no useful share.
    pub is_part: bool,
    /// The number of hosts with an observed rank.
    pub hosts: usize,
    /// The number of ranks in each phase. Every phase has an entry.
    pub phases: BTreeMap<Phase, usize>,
    /// The ranks' time.
    pub time: TimeSum,
    /// The job's cores, and where their time went.
    pub cores: JobCores,
    /// The longest wall time of any one rank.
    pub wall_s: f64,
    /// Seconds for which every unfinished rank has been in one MPI call, or 0.
    pub stalled_s: f64,
    /// The POP efficiencies, or `None` until a rank has run.
    pub efficiency: Option<Efficiency>,
    /// The cost of observing, the agent's work included, as a fraction of the ranks' unfrozen time.
    pub overhead: Option<f64>,
    /// What the job has lent to scavenger jobs, or borrowed as one.
    pub lending: Option<Lending>,
    /// The rank that computes markedly more than the others, if there is one.
    pub straggler: Option<Straggler>,
    /// The calls of each MPI function. The function with the most time comes first.
    pub functions: Vec<FunctionSum>,
}

impl JobSummary {
    /// Summarizes `totals`, which come from the nodes that `coverage` says.
    pub fn of(totals: &JobTotals, coverage: NodeCoverage) -> Self {
        let ranks = &totals.ranks[..];
        let elsewhere = unseen_ranks(totals);
        let is_part = elsewhere > 0;
        let unseen_ranks = if coverage == NodeCoverage::Local { 0 } else { elsewhere };
        let may_lack_ranks = coverage == NodeCoverage::Uncertain || unseen_ranks > 0;
        let accuracy = accuracy(ranks, may_lack_ranks || !totals.unobserved.is_empty());
        let time = TimeSum::of(ranks);
        let hosts = ranks.iter().map(|rank| &rank.host).collect::<BTreeSet<_>>().len();
        let mut cores = JobCores::of(totals, !may_lack_ranks && totals.unobserved.is_empty());
        // The time in which a scavenger gives way is not its own to waste.
        if totals.lending.is_some_and(|it| it.is_scavengers()) {
            cores.seconds[TimePart::Stopped] +=
                std::mem::take(&mut cores.seconds[TimePart::Starved]);
        }
        // The agent takes its time from one rank of a node. The others wait for that one, unless
        // they would have slept.
        let awake = 1.0 - cores.seconds.share_of_total(cores.seconds[TimePart::Sleep]);
        let side_by_side = totals.worlds().map(<[_]>::len).max().unwrap_or(0) as f64;
        let waiting = (awake * side_by_side / hosts.max(1) as f64).max(1.0);
        let overhead_s = time.overhead_s + totals.agent_cpu_s * waiting;
        let in_phase = |phase| ranks.iter().filter(|rank| rank.phase == phase).count();
        let unfinished = ranks.iter().filter(|rank| rank.phase != Phase::Finished);
        Self {
            accuracy,
            ranks: ranks.len(),
            partial_ranks: ranks.iter().filter(|rank| rank.partial).count(),
            unseen_ranks,
            is_part,
            hosts,
            phases: Phase::ALL.map(|phase| (phase, in_phase(phase))).into(),
            time,
            cores,
            wall_s: ranks.iter().map(|rank| rank.wall_s).fold(0.0, f64::max),
            stalled_s: unfinished.map(|rank| rank.stalled_s).reduce(f64::min).unwrap_or(0.0),
            efficiency: Efficiency::of(ranks).filter(|_| !is_part),
            overhead: (time.running_s > 0.0).then(|| (overhead_s / time.running_s).min(1.0)),
            lending: totals.lending,
            straggler: Straggler::of(ranks).filter(|_| !is_part),
            functions: by_function(ranks, accuracy),
        }
    }

    /// Whether the job has run in other jobs' waiting time.
    pub fn is_scavenger(&self) -> bool {
        self.lending.is_some_and(|it| it.is_scavengers())
    }

    /// The share of the job's core time that went to computing, leaving out stopped time.
    pub fn useful(&self) -> Option<f64> {
        self.cores.seconds.useful().filter(|_| !self.is_part)
    }

    /// The accuracy of [`useful`](Self::useful), and of the shares of core time.
    pub fn core_accuracy(&self) -> Accuracy {
        self.accuracy.of_ratio().max(Accuracy::exact_if(!self.cores.is_sampled))
    }
}

/// The accuracy of a sum over `ranks`, which may not be all the ranks that belong in it.
pub(crate) fn accuracy(ranks: &[RankTotals], lacks_ranks: bool) -> Accuracy {
    let at_best = if lacks_ranks { Accuracy::Incomplete } else { Accuracy::Exact };
    ranks.iter().map(RankTotals::accuracy).fold(at_best, Accuracy::max)
}

/// Without the worlds' names only the largest world's size is known.
fn unseen_ranks(totals: &JobTotals) -> usize {
    let lacking = |size: Option<u32>, seen| (size.unwrap_or(0) as usize).saturating_sub(seen);
    let of_world = |ranks: &[RankTotals]| {
        Some(lacking(totals.world_names.get(ranks[0].world as usize)?.size, ranks.len()))
    };
    let of_largest = lacking(totals.world_size, totals.worlds().map(<[_]>::len).max().unwrap_or(0));
    let by_world = totals.worlds().map(of_world).sum::<Option<usize>>();
    let has_sizes = totals.world_names.iter().any(|name| name.size.is_some());
    let unseen = by_world.filter(|_| has_sizes && !totals.ranks.is_empty()).unwrap_or(of_largest);
    unseen.saturating_sub(totals.unobserved.len())
}

/// The rank that computes for the largest share of its unfrozen time, while the others wait.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Straggler {
    /// The rank in `MPI_COMM_WORLD`.
    pub rank: u32,
    /// The host that the rank runs on.
    pub host: String,
    /// The share of its unfrozen time in which the rank computes.
    pub compute: f64,
    /// The mean of that share over the other ranks.
    pub others: f64,
}

impl Straggler {
    fn of(ranks: &[RankTotals]) -> Option<Self> {
        let share = |rank: &RankTotals| rank.outside_mpi_s() / rank.running_s();
        let started: Vec<_> = ranks.iter().filter(|rank| rank.running_s() > 0.0).collect();
        let slowest = started.iter().max_by(|a, b| share(a).total_cmp(&share(b)))?;
        let (compute, sum) = (share(slowest), started.iter().map(|rank| share(rank)).sum::<f64>());
        let others = (sum - compute) / (started.len() - 1) as f64;
        // The lead must hold even if all of the other ranks' unknown time was computing.
        let unknown = |rank: &&RankTotals| rank.unknown_s / rank.running_s();
        let doubt = (started.iter().map(unknown).sum::<f64>() - unknown(slowest))
            / (started.len() - 1) as f64;
        (started.len() > 1 && compute - others - doubt >= STRAGGLER_LEAD).then(|| Self {
            rank: slowest.rank,
            host: slowest.host.clone(),
            compute,
            others,
        })
    }
}

#[cfg(test)]
mod tests {
    use Accuracy::{Estimated, Exact, Incomplete};
    use NodeCoverage::{All, Local, Uncertain};

    use super::*;
    use crate::core_time::TimePart;
    use crate::totals::{CallTotals, Unobserved, WorldName};

    /// Two exact ranks, each of which sent three messages of 8 bytes.
    fn summary(coverage: NodeCoverage, change: impl Fn(&mut JobTotals)) -> JobSummary {
        let sends = CallTotals {
            count: 3,
            time_s: 1.0,
            bytes: Some(24),
            exact: true,
            ..CallTotals::default()
        };
        let rank = |rank| RankTotals {
            rank,
            wall_s: 4.0,
            mpi_s: 1.0,
            exact: true,
            calls: [("MPI_Send".into(), sends.clone())].into(),
            ..RankTotals::default()
        };
        let ranks = vec![rank(0), rank(1)];
        let mut totals = JobTotals { ranks, world_size: Some(2), ..JobTotals::default() };
        change(&mut totals);
        JobSummary::of(&totals, coverage)
    }

    /// The accuracy of the job's times, of the time in sends, and of the number of sends.
    fn accuracies(coverage: NodeCoverage, change: impl Fn(&mut JobTotals)) -> [Accuracy; 3] {
        let summary = summary(coverage, change);
        let sends = summary.functions[0].calls;
        [summary.accuracy, sends.time_accuracy, sends.count.accuracy]
    }

    fn first_sends(totals: &mut JobTotals) -> &mut CallTotals {
        totals.ranks[0].calls.get_mut("MPI_Send").unwrap()
    }

    #[test]
    fn a_part_is_never_judged() {
        let named = |size| WorldName { size: Some(size), ..WorldName::default() };
        for coverage in [Local, All] {
            let part = summary(coverage, |job| job.world_size = Some(3));
            assert_eq!((part.efficiency, part.useful(), part.time.wall_s), (None, None, 8.0));
            let smaller_world = summary(coverage, |job| {
                job.ranks[1].world = 1;
                (job.world_size, job.world_names) = (Some(2), vec![named(2), named(1)]);
            });
            assert!(smaller_world.is_part && !summary(coverage, |_| {}).is_part);
        }
    }

    #[test]
    fn times_and_calls_are_summed_over_ranks() {
        let summary = summary(All, |_| {});
        let sends = summary.functions[0].calls;
        assert_eq!((sends.count.value, sends.time_s, sends.bytes.unwrap().value), (6, 2.0, 48));
        assert_eq!((summary.time.wall_s, summary.wall_s, summary.accuracy), (8.0, 4.0, Exact));
        assert_eq!(summary.cores.seconds.shares().unwrap()[TimePart::Mpi], 0.25);
    }

    #[test]
    fn an_estimate_marks_only_the_sums_that_contain_it() {
        assert_eq!(accuracies(All, |job| job.ranks[0].exact = false), [Estimated, Exact, Exact]);
        let uncountable = |job: &mut JobTotals| {
            job.ranks[0].exact = false;
            first_sends(job).exact = false;
            first_sends(job).at_least = true;
        };
        assert_eq!(accuracies(All, uncountable), [Estimated, Estimated, Incomplete]);
    }

    #[test]
    fn anything_missing_makes_every_sum_a_lower_bound() {
        let unreadable = Unobserved { pid: 1, cause: "unreadable".into(), reason: String::new() };
        for coverage in [Local, All] {
            assert_eq!(accuracies(coverage, |job| job.ranks[0].partial = true), [Incomplete; 3]);
            let hide = |job: &mut JobTotals| job.unobserved.push(unreadable.clone());
            assert_eq!(accuracies(coverage, hide), [Incomplete; 3]);
        }
        assert_eq!(accuracies(Uncertain, |_| {}), [Incomplete; 3]);
    }

    #[test]
    fn ranks_on_other_nodes_are_missing_from_a_job_but_not_from_a_node() {
        assert_eq!(accuracies(All, |job| job.world_size = Some(3)), [Incomplete; 3]);
        assert_eq!(accuracies(Local, |job| job.world_size = Some(3)), [Exact; 3]);
    }

    #[test]
    fn halves_of_two_worlds_do_not_make_one_whole_world() {
        let summary = summary(All, |job| job.ranks[1].world = 1);
        assert_eq!((summary.unseen_ranks, summary.accuracy), (1, Incomplete));
    }

    #[test]
    fn every_rank_of_a_node_waits_for_the_agent() {
        assert_eq!(summary(All, |job| job.agent_cpu_s = 0.04).overhead, Some(0.01));
        let apart = |job: &mut JobTotals| (job.agent_cpu_s, job.ranks[1].host) = (0.08, "b".into());
        assert_eq!(summary(All, apart).overhead, Some(0.01));
        let asleep = |job: &mut JobTotals| {
            job.agent_cpu_s = 0.04;
            let time = [(TimePart::Sleep, 1.0)].into_iter().collect();
            job.ranks.iter_mut().for_each(|rank| rank.time = Some(time));
        };
        assert_eq!(summary(All, asleep).overhead, Some(0.005));
    }

    #[test]
    fn bytes_that_overflow_are_unknown() {
        let summary = summary(All, |job| first_sends(job).bytes = Some(u64::MAX));
        assert_eq!(summary.functions[0].calls.bytes, None);
    }

    #[test]
    fn an_estimate_in_a_job_with_missing_ranks_counts_as_what_was_seen() {
        let summary = summary(Uncertain, |job| {
            let sends = first_sends(job);
            (sends.exact, sends.count, sends.count_range) = (false, 100, Some([70, 140]));
            sends.count_seen = Some(10);
        });
        let sends = summary.functions[0].calls;
        assert_eq!((sends.count.value, sends.count.range, sends.mean_bytes()), (13, None, None));
    }

    #[test]
    fn unknown_time_is_not_computing_and_makes_no_straggler() {
        let hidden = summary(All, |job| job.ranks[0].unknown_s = 2.0);
        let shares = hidden.cores.seconds.shares().unwrap();
        assert_eq!(
            [TimePart::Compute, TimePart::Mpi, TimePart::Unknown].map(|it| shares[it]),
            [0.5, 0.25, 0.25]
        );
        assert_eq!((hidden.efficiency.unwrap().parallel, hidden.accuracy), (0.5, Estimated));
        assert_eq!(hidden.straggler, None);

        let waiting = summary(All, |job| (job.ranks[0].mpi_s, job.ranks[0].unknown_s) = (2.0, 1.0));
        assert_eq!(waiting.straggler.map(|it| (it.rank, it.others)), Some((1, 0.25)));
    }
}
