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
use lockstep_tests::{Rig, Suite, TestCluster};
use nix::sys::signal::Signal;

use self::footprint::{FAULTY_HOST, History, STABLE_HOST};
use self::jobs::{Programs, SoakJob};
use self::series::Scrapes;

const JOBS_IN_A_ROUND: usize = 12;
/// The length of a round. A steady pace keeps level the data that daemons retain for a while after
/// each job.
const ROUND: Duration = Duration::from_secs(15);
/// Growth is judged only in runs at least this long. In shorter ones the daemons are still filling
/// the histories that they keep on purpose.
const MIN_LENGTH_TO_JUDGE: Duration = Duration::from_secs(15 * 60);

pub fn register(suite: &mut Suite) {
    suite.test("rounds", rounds);
    suite.test("a_leak_is_told_from_noise", |_| footprint::tells_a_leak_from_noise());
}

fn setting(name: &str) -> Result<u64> {
    std::env::var(name).map_or(Ok(0), |text| text.parse().with_context(|| name.to_owned()))
}

#[derive(Default)]
struct SoakCounts {
    jobs: usize,
    cancelled: usize,
    /// The ranks whose counts were all marked as exact, and matched their ledgers.
    exact_ranks: usize,
    kills: usize,
    stalls: usize,
}

struct Soak<'rig> {
    rig: &'rig Rig,
    cluster: TestCluster<'rig>,
    programs: Programs,
    rng: Rng,
    scrapes: Scrapes,
    tally: SoakCounts,
}

fn rounds(rig: &Rig) -> Result<()> {
    let length = Duration::from_secs(60 * setting("LOCKSTEP_TEST_SOAK_MINUTES")?);
    let mut soak = Soak {
        rig,
        programs: Programs::build(rig)?,
        cluster: TestCluster::start(rig, 2, &["--keep-jobs", "100"])?,
        rng: Rng::with_seed(setting("LOCKSTEP_TEST_SOAK_SEED")?),
        scrapes: Scrapes::default(),
        tally: SoakCounts::default(),
    };
    let (began, mut history) = (Instant::now(), History::default());
    for round in 1.. {
        let next = Instant::now() + ROUND;
        // After the first third the controller is no longer killed, so that its leaks show too.
        let targets: &[_] =
            if began.elapsed() * 3 < length { &[HEAD, FAULTY_HOST] } else { &[FAULTY_HOST] };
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
        rig.renew()?;
        sleep(next.saturating_duration_since(Instant::now()));
    }

    if !length.is_zero() {
        let SoakCounts { jobs, cancelled, exact_ranks, kills, stalls } = soak.tally;
        println!("{jobs} jobs, {cancelled} cancelled; {kills} daemons killed, {stalls} stalled");
        println!("{exact_ranks} ranks were counted exactly\n{history}");
        ensure!(exact_ranks * 4 >= jobs, "too few ranks were exact for their counts to prove much");
        match length >= MIN_LENGTH_TO_JUDGE {
            true => history.ensure_flat()?,
            false => println!("growth is judged only from {MIN_LENGTH_TO_JUDGE:?} up"),
        }
    }
    soak.cluster.shut_down()
}

impl<'rig> Soak<'rig> {
    fn round(&mut self, targets: &[usize]) -> Result<()> {
        let mut jobs = Vec::new();
        while jobs.len() < JOBS_IN_A_ROUND {
            let name = format!("job{}", self.tally.jobs + jobs.len());
            jobs.push(self.programs.start(self.rig, &self.cluster, name, &mut self.rng)?);
            for _ in 0..2 {
                sleep(Duration::from_millis(self.rng.u64(..300)));
                self.act_at_random(&mut jobs, targets)?;
            }
            self.scrapes.check(self.cluster.agent_metrics(STABLE_HOST)?, Instant::now())?;
        }

        jobs.iter_mut().try_for_each(|job| job.let_finish(&self.cluster))?;
        for job in jobs {
            let what = job.to_string();
            let outcome = job.check(self.rig, &self.cluster, &self.programs).context(what)?;
            self.tally.jobs += 1;
            self.tally.cancelled += usize::from(outcome.was_cancelled);
            self.tally.exact_ranks += outcome.exact_ranks;
        }
        Ok(())
    }

    fn act_at_random(&mut self, jobs: &mut [SoakJob<'rig>], targets: &[usize]) -> Result<()> {
        let job = &mut jobs[self.rng.usize(..jobs.len())];
        let host = targets[self.rng.usize(..targets.len())];
        let outage = Duration::from_millis(self.rng.u64(..1500));
        match self.rng.u8(..24) {
            0 => {
                let signal = if self.rng.u8(..4) == 0 { Signal::SIGTERM } else { Signal::SIGKILL };
                self.cluster.end_daemon(host, signal)?;
                sleep(outage);
                self.cluster.start_daemon(host)?;
                self.tally.kills += 1;
                self.cluster.wait_until_all_up()
            }
            1 => {
                self.cluster.daemon(host)?.signal(Signal::SIGSTOP)?;
                sleep(outage);
                self.tally.stalls += 1;
                self.cluster.daemon(host)?.signal(Signal::SIGCONT)
            }
            2..4 => job.cancel(self.rig, &self.cluster),
            4..7 => job.suspend_or_resume(self.rig, &self.cluster),
            7..10 => job.inspect(self.rig, &self.cluster, &mut self.rng),
            _ => self.cluster.release(&job.name),
        }
    }
}
