//! Rounds of random jobs, users, cancellations and daemon kills. After each round every result is
//! checked and the cluster is measured at rest. `cargo xtask soak` runs them for half an hour.

mod footprint;
mod jobs;
mod series;

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use lockstep_tests::cluster::HEAD;
use lockstep_tests::{Cluster, Rig, Suite};
use nix::sys::signal::Signal;

use self::footprint::{History, VICTIM, WITNESS};
use self::jobs::{Programs, Ticket};
use self::series::Scrapes;

const JOBS_IN_A_ROUND: usize = 12;
/// The length of a round. A steady pace keeps level the data that daemons retain for a while after
/// each job.
const ROUND: Duration = Duration::from_secs(15);
/// Growth is judged only in runs at least this long. In shorter ones the daemons are still filling
/// the histories that they keep on purpose.
const SHORTEST_TO_JUDGE: Duration = Duration::from_secs(15 * 60);

pub fn register(suite: &mut Suite) {
    suite.test("rounds", rounds);
    suite.test("a_leak_is_told_from_noise", |_| footprint::tells_a_leak_from_noise());
}

fn setting(name: &str) -> Result<u64> {
    std::env::var(name).map_or(Ok(0), |text| text.parse().with_context(|| name.to_owned()))
}

#[derive(Default)]
struct Tally {
    jobs: usize,
    cancelled: usize,
    /// The ranks whose counts were all marked as exact, and matched their ledgers.
    exact_ranks: usize,
    kills: usize,
    stalls: usize,
}

struct Soak<'rig> {
    rig: &'rig Rig,
    cluster: Cluster<'rig>,
    programs: Programs,
    dice: Rng,
    scrapes: Scrapes,
    tally: Tally,
}

fn rounds(rig: &Rig) -> Result<()> {
    let length = Duration::from_secs(60 * setting("LOCKSTEP_TEST_SOAK_MINUTES")?);
    let mut soak = Soak {
        rig,
        programs: Programs::build(rig)?,
        cluster: Cluster::start(rig, 2, &["--keep-jobs", "100"])?,
        dice: Rng::with_seed(setting("LOCKSTEP_TEST_SOAK_SEED")?),
        scrapes: Scrapes::default(),
        tally: Tally::default(),
    };
    let (began, mut history) = (Instant::now(), History::default());
    for round in 1.. {
        let next = Instant::now() + ROUND;
        // After the first third the controller is no longer killed, so that its leaks show too.
        let targets: &[_] = if began.elapsed() * 3 < length { &[HEAD, VICTIM] } else { &[VICTIM] };
        soak.round(targets).with_context(|| format!("round {round}"))?;
        footprint::ensure_at_rest(rig, &soak.cluster).with_context(|| format!("round {round}"))?;
        history.measure(rig, &soak.cluster)?;
        if began.elapsed() >= length {
            break;
        }
        println!(
            "{:5} s, {:4} jobs: {}",
            began.elapsed().as_secs(),
            soak.tally.jobs,
            history.last()
        );
        rig.start_afresh()?;
        sleep(next.saturating_duration_since(Instant::now()));
    }

    if !length.is_zero() {
        let Tally { jobs, cancelled, exact_ranks, kills, stalls } = soak.tally;
        println!("{jobs} jobs, {cancelled} cancelled; {kills} daemons killed, {stalls} stalled");
        println!("{exact_ranks} ranks were counted exactly\n{history}");
        ensure!(exact_ranks * 4 >= jobs, "too few ranks were exact for their counts to prove much");
        match length >= SHORTEST_TO_JUDGE {
            true => history.ensure_flat()?,
            false => println!("growth is judged only from {SHORTEST_TO_JUDGE:?} up"),
        }
    }
    soak.cluster.shut_down()
}

impl<'rig> Soak<'rig> {
    fn round(&mut self, targets: &[usize]) -> Result<()> {
        let mut tickets = Vec::new();
        while tickets.len() < JOBS_IN_A_ROUND {
            let name = format!("job{}", self.tally.jobs + tickets.len());
            tickets.push(self.programs.start(self.rig, &self.cluster, name, &mut self.dice)?);
            for _ in 0..2 {
                sleep(Duration::from_millis(self.dice.u64(..300)));
                self.meddle(&mut tickets, targets)?;
            }
            self.scrapes.check(self.cluster.agent_metrics(WITNESS)?, Instant::now())?;
        }

        tickets.iter_mut().try_for_each(|ticket| ticket.let_finish(&self.cluster))?;
        for ticket in tickets {
            let what = ticket.to_string();
            let outcome = ticket.check(self.rig, &self.cluster, &self.programs).context(what)?;
            self.tally.jobs += 1;
            self.tally.cancelled += usize::from(outcome.was_cancelled);
            self.tally.exact_ranks += outcome.exact_ranks;
        }
        Ok(())
    }

    fn meddle(&mut self, tickets: &mut [Ticket<'rig>], targets: &[usize]) -> Result<()> {
        let ticket = &mut tickets[self.dice.usize(..tickets.len())];
        let host = targets[self.dice.usize(..targets.len())];
        let outage = Duration::from_millis(self.dice.u64(..1500));
        match self.dice.u8(..24) {
            0 => {
                let signal = if self.dice.u8(..4) == 0 { Signal::SIGTERM } else { Signal::SIGKILL };
                self.cluster.end_daemon(host, signal)?;
                sleep(outage);
                self.cluster.start_daemon(host)?;
                self.tally.kills += 1;
                self.cluster.wait_until_whole()
            }
            1 => {
                self.cluster.daemon(host)?.signal(Signal::SIGSTOP)?;
                sleep(outage);
                self.tally.stalls += 1;
                self.cluster.daemon(host)?.signal(Signal::SIGCONT)
            }
            2..4 => ticket.cancel(self.rig, &self.cluster),
            4..7 => ticket.suspend_or_resume(self.rig, &self.cluster),
            7..10 => ticket.look(self.rig, &self.cluster, &mut self.dice),
            _ => self.cluster.release(&ticket.name),
        }
    }
}
