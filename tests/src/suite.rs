//! Collects the tests and runs them one at a time.

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::Rig;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(Debug)]
struct Missing(String);

impl Display for Missing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "needs {}", self.0)
    }
}

impl std::error::Error for Missing {}

/// Unless a prerequisite is `present`, gives the error that reports the test as ignored, or fails
/// it in a strict run.
pub fn need(present: bool, what: impl Display) -> Result<()> {
    if present { Ok(()) } else { Err(Missing(what.to_string()).into()) }
}

/// The list of tests.
#[derive(Default)]
pub struct Suite {
    topic: &'static str,
    trials: Vec<Trial>,
}

impl Suite {
    /// Adds the tests that `register` names, under a common prefix.
    pub fn topic(mut self, topic: &'static str, register: fn(&mut Self)) -> Self {
        self.topic = topic;
        register(&mut self);
        self
    }

    /// Adds a test.
    pub fn test(
        &mut self,
        name: impl Display,
        body: impl FnOnce(&Rig) -> Result<()> + Send + 'static,
    ) {
        let name = format!("{}::{name}", self.topic);
        self.trials.push(Trial::ignorable_test(name, || run(body)));
    }

    /// Runs the tests that the command line selects.
    pub fn main(self) -> ExitCode {
        let mut arguments = Arguments::from_args();
        arguments.test_threads = Some(1);
        for fatal in [Signal::SIGINT, Signal::SIGTERM] {
            // SAFETY: the handler only stores to an atomic.
            unsafe { signal(fatal, SigHandler::Handler(interrupt)) }.expect("it can be caught");
        }
        libtest_mimic::run(&arguments, self.trials).exit_code()
    }
}

extern "C" fn interrupt(_: libc::c_int) {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

/// Whether the running test should give up, so that its processes are ended before we exit.
pub(crate) fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

fn is_strict() -> bool {
    std::env::var_os("LOCKSTEP_TEST_STRICT").is_some()
}

fn run(body: impl FnOnce(&Rig) -> Result<()>) -> Result<Completion, Failed> {
    let rig = Rig::new()?;
    let outcome = catch_unwind(AssertUnwindSafe(|| body(&rig)))
        .unwrap_or_else(|_| Err(anyhow!("the test panicked")))
        .and_then(|()| rig.ensure_nothing_panicked());
    if interrupted() {
        drop(rig);
        std::process::exit(130);
    }
    match outcome {
        Ok(()) => Ok(Completion::Completed),
        Err(error) => match error.downcast_ref::<Missing>() {
            Some(missing) if is_strict() => Err(format!("it {missing}, and may not skip").into()),
            Some(missing) => Ok(Completion::ignored_with(missing)),
            None => Err(format!("{error:#}\n\n{}", rig.transcript()).into()),
        },
    }
}
