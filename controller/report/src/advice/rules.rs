//! The rules that find each [`Problem`] in a job's figures.

use lockstep_abi::CallKind;
use lockstep_model::{Accuracy, CallSum, Efficiency, FunctionSum, RankTotals, Route};
use lockstep_text::figures::{bytes, percent, plural, ranges, seconds};
use lockstep_text::terminal::fit;

use super::problem::{Advice, Problem};
use super::small_calls::SmallCalls;
use crate::analysis::calls::by_site;
use crate::analysis::placement::{AffinityGroup, HostRanks, hosts, starvation};
use crate::analysis::time_split::{TimeCategory, TimeSplit, kind_of};
use crate::analysis::traffic::WorldTraffic;
use crate::figures::ratio;
use crate::report::JobReport;

/// A problem is reported only if it costs at least this share of the job's time.
const WORTH_ADVICE: f64 = 0.1;
/// The higher threshold for losses that every job has some of, such as time in communication.
const UNUSUAL: f64 = 0.25;

/// A job, with the breakdowns that several rules need.
struct RuleInputs<'a> {
    job: &'a JobReport,
    efficiency: Efficiency,
    split: TimeSplit,
    hosts: Vec<HostRanks<'a>>,
}

/// Applies every rule. The costliest problem comes first, except that a lack of CPUs comes before
/// all others, since it distorts the other figures.
pub(super) fn apply(job: &JobReport, efficiency: Efficiency) -> Vec<Advice> {
    let split = TimeSplit::of_all(&job.ranks);
    let facts = RuleInputs { job, efficiency, split, hosts: hosts(job) };

    let cores = facts.shared_cores().or_else(|| facts.busy_cores());
    let specific = [facts.small_messages(), facts.small_collectives(), facts.io()];
    let mut advice: Vec<Advice> = specific.into_iter().flatten().collect();
    if advice.is_empty() && cores.is_none() {
        advice.extend(facts.communication());
    }
    advice.extend(facts.imbalance());
    advice.sort_by(|a, b| b.cost.total_cmp(&a.cost));
    cores.into_iter().chain(advice).collect()
}

impl RuleInputs<'_> {
    fn shared_cores(&self) -> Option<Advice> {
        let cost = |binding: &AffinityGroup| {
            let by_numbers = 1.0 - binding.cpus.len() as f64 / binding.confined.len() as f64;
            // Prefer the measured run-queue time, since ranks that mostly sleep can share a core at
            // no cost.
            starvation(binding.confined.iter().copied()).unwrap_or(by_numbers)
        };
        let crowded: Vec<(&HostRanks, AffinityGroup)> = (self.hosts.iter())
            .flat_map(|host| host.bindings().into_iter().map(move |binding| (host, binding)))
            .filter(|(_, binding)| binding.is_crowded())
            .collect();
        let (host, worst) = crowded.iter().max_by(|a, b| cost(&a.1).total_cmp(&cost(&b.1)))?;
        let mut evidence = format!(
            "Ranks {} on {} had only {} ({}) between them",
            fit(&ranges(worst.confined.iter().map(|rank| rank.rank)), 40),
            fit(host.name, 64),
            plural(worst.cpus.len(), "CPU"),
            fit(&ranges(worst.cpus.iter().copied()), 40),
        );
        if let Some(waited) = starvation(worst.confined.iter().copied()) {
            evidence += &format!(", and stood in line for {} of their time", percent(waited));
        }
        evidence += &match crowded.len() - 1 {
            0 => ".".into(),
            more => format!(". So it was with {}.", plural(more, "more group")),
        };
        (cost(worst) >= WORTH_ADVICE).then(|| Advice {
            problem: Problem::SharedCores,
            cost: cost(worst),
            evidence,
            remedy:
                "Give each rank a core of its own: start fewer ranks on a host, or correct the \
                     launcher's binding. A rank that waits spins, and takes the time from its \
                     neighbour."
                    .into(),
        })
    }

    fn busy_cores(&self) -> Option<Advice> {
        let waits = self.hosts.iter().filter_map(|h| Some((h, starvation(h.ranks.clone())?)));
        let (host, cost) = waits.max_by(|a, b| a.1.total_cmp(&b.1))?;
        (cost >= UNUSUAL).then(|| Advice {
            problem: Problem::BusyCores,
            cost,
            evidence: format!(
                "The ranks on {} were ready to run and had no CPU for {} of their time. The other \
                 figures include that wait.",
                fit(host.name, 64),
                percent(cost)
            ),
            remedy: "Look for other programs on that host, and for more threads in a rank than it \
                     has CPUs (OMP_NUM_THREADS)."
                .into(),
        })
    }

    fn imbalance(&self) -> Option<Advice> {
        let job = self.job;
        // Unknown time may have been work, which the ranks that seem to have had less then did.
        let doubt = job.summary.time.unknown_share();
        let cost = self.efficiency.communication - self.efficiency.parallel - doubt;
        // A rank whose observation began late only seems to have had less work, so do not judge.
        if cost < WORTH_ADVICE
            || self.efficiency.load_balance > 0.85
            || job.summary.partial_ranks > 0
        {
            return None;
        }
        let (slowest, mean) = job.slowest()?;
        let [most, usual] =
            [slowest.useful_s(), mean].map(|time| job.ratio_accuracy().mark(seconds(time)));
        let name = job.rank_name(slowest);
        let mut evidence = format!(
            "Rank {name} computed for {most} and the mean rank for {usual}, so the others waited."
        );
        let mut remedy = format!(
            "Divide the work more evenly, beginning with rank {name}. With equal shares the job \
             could end up to {} sooner.",
            Accuracy::Estimated.mark(seconds(slowest.useful_s() - mean))
        );
        if let Some(host) = self.slow_host(slowest, mean) {
            evidence += &format!(" All ranks on {} were slow, and no others.", fit(host, 64));
            remedy = "Run it without that host. If the same ranks are slow elsewhere, they have \
                      more work; if not, the host is at fault."
                .into();
        }
        Some(Advice { problem: Problem::Imbalance, cost, evidence, remedy })
    }

    /// The slowest rank's host, if all ranks on that host are slow and no other rank is.
    fn slow_host<'a>(&self, slowest: &'a RankTotals, mean: f64) -> Option<&'a str> {
        let is_slow = |rank: &RankTotals| rank.useful_s() > mean.midpoint(slowest.useful_s());
        let is_there = |rank: &RankTotals| rank.host == slowest.host;
        let world = || self.job.ranks.iter().filter(|rank| rank.world == slowest.world);
        let is_the_host = world().filter(|rank| is_there(rank)).count() > 1
            && world().all(|rank| is_slow(rank) == is_there(rank));
        is_the_host.then_some(&slowest.host)
    }

    fn small_messages(&self) -> Option<Advice> {
        let (cost, evidence) = self.small_calls(TimeCategory::PointToPoint, "sent", "messages")?;
        let remedy = "Pack what goes to the same rank into fewer, larger messages. At this size \
                      each costs its latency, however little is in it.";
        Some(Advice { problem: Problem::SmallMessages, cost, evidence, remedy: remedy.into() })
    }

    fn small_collectives(&self) -> Option<Advice> {
        let (cost, evidence) =
            self.small_calls(TimeCategory::Collective, "made", "collective calls")?;
        let remedy = "Reduce several values in one call, test for convergence less often, and \
                      remove barriers that guard nothing.";
        Some(Advice { problem: Problem::SmallCollectives, cost, evidence, remedy: remedy.into() })
    }

    /// The cost of, and the evidence for, frequent small calls of one category, if they matter.
    fn small_calls(&self, category: TimeCategory, verb: &str, noun: &str) -> Option<(f64, String)> {
        let calls = SmallCalls::find(self.job, category, verb, noun)?;
        // Count all point-to-point time, since receives never have a size. Of collectives, count
        // only those of known size, since the others may be large.
        let share = match category {
            TimeCategory::Collective => ratio(calls.time_s, self.job.summary.time.running_s),
            _ => self.split.share_of_running(category),
        }
        .min(self.split.share_of_running(category));
        let cost = share.min(self.lost_in_communication());
        (cost >= 1.5 * WORTH_ADVICE).then(|| {
            let share = self.job.ratio_accuracy().mark(percent(share));
            let largest = self.largest(category);
            (cost, format!("{} {share} of its time on them.{largest}", calls.evidence))
        })
    }

    fn io(&self) -> Option<Advice> {
        let cost = self.split.share_of_running(TimeCategory::Io);
        let is_io = |function: &str| TimeCategory::of_call(function) == TimeCategory::Io;
        let calls = self.job.ranks.iter().flat_map(|rank| &rank.calls);
        let writes = calls.filter(|(name, calls)| is_io(name) && calls.bytes.is_some());
        let written: CallSum = writes.map(|(_, calls)| CallSum::of(calls)).sum();
        let share = self.job.ratio_accuracy().mark(percent(cost));
        let mut evidence = format!("The ranks spent {share} of their time in MPI-IO");
        let size = written.mean_bytes().filter(|_| !self.job.lacks_counts(is_io));
        if let Some(size) = size {
            evidence += &format!(", and wrote {} at a time", size.show(bytes));
        }
        let remedy = match size.map(|size| size.value) {
            Some(..65_536) => {
                "Gather the data into writes of a megabyte or more, or let the library do so with \
                 collective calls such as MPI_File_write_all."
            }
            _ => {
                "Read, write and sync less often, use collective calls, and stripe large files \
                 over more of the file system's servers."
            }
        };
        (cost >= WORTH_ADVICE).then(|| Advice {
            problem: Problem::Io,
            cost,
            evidence: format!("{evidence}.{}", self.largest(TimeCategory::Io)),
            remedy: remedy.into(),
        })
    }

    /// The rule for time in MPI that no more specific rule explains.
    fn communication(&self) -> Option<Advice> {
        let cost = self.lost_in_communication();
        let top = self.job.summary.functions.first().filter(|_| cost >= UNUSUAL)?;
        let category = TimeCategory::of_call(&top.name);
        let traffic = || WorldTraffic::of(self.job).filter(|it| it.accuracy.is_complete());
        let remedy = match kind_of(&top.name) {
            Some(CallKind::Setup) => "Make communicators and windows once, and keep them.",
            _ if self.job.probe != Some(Route::Pmpi)
                && SmallCalls::could_hide_in(self.job, category) =>
            {
                "Run it with `--probe pmpi`, whose counts tell many small calls from large \
                 messages and from ranks that are late."
            }
            Some(CallKind::Collective | CallKind::PostCollective) => {
                "Either the collectives move much data, or a different rank is late each time. \
                 Overlap them with work (MPI_Iallreduce and its kin), or use fewer ranks."
            }
            _ if traffic().and_then(|it| it.between_hosts()) > Some(0.5) => {
                "Most traffic crosses the network: place ranks that talk together on one host \
                 (lockstep map --traffic), and compute while MPI_Isend and MPI_Irecv are under way."
            }
            _ => {
                "Post receives early, and compute while MPI_Isend and MPI_Irecv are under way. If \
                 ranks wait for each other in a chain, break it, or use fewer ranks."
            }
        };
        let share = self.job.ratio_accuracy().mark(percent(cost));
        let evidence = format!("Even the busiest rank did no useful work for {share} of the run.");
        Some(Advice {
            problem: Problem::Communication,
            cost,
            evidence: evidence + &self.largest(category),
            remedy: remedy.into(),
        })
    }

    /// The functions whose time counts towards `category`, the one with the most time first.
    fn functions_in(&self, category: TimeCategory) -> impl Iterator<Item = &FunctionSum> {
        let functions = self.job.summary.functions.iter();
        functions.filter(move |function| TimeCategory::of_call(&function.name) == category)
    }

    /// The share of the time in MPI that would remain even with perfect load balance.
    fn lost_in_communication(&self) -> f64 {
        let of_busiest =
            self.job.slowest().map(|(rank, _)| ratio(rank.unknown_s, rank.running_s()));
        let unknown = of_busiest.unwrap_or(self.job.summary.time.unknown_share());
        (1.0 - self.efficiency.communication - unknown).min(self.split.share_in_mpi())
    }

    /// A sentence to append to the evidence, naming the function of this category with the most
    /// time, and its main call site.
    fn largest(&self, category: TimeCategory) -> String {
        let Some(top) = self.functions_in(category).next() else {
            return String::new();
        };
        let site = by_site(self.job).into_iter().find(|it| it.place.function == top.name);
        let site = site.filter(|site| site.time_s > top.calls.time_s / 2.0);
        let place = site.map(|site| format!(", mostly at {}", fit(&site.location(), 64)));
        format!(" {} took longest{}.", fit(&top.name, 40), place.unwrap_or_default())
    }
}
