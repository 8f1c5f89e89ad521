//! Collects the tests and runs them one at a time.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::deadline::{catch_interrupts, interrupted};
use crate::prerequisite::Missing;
use crate::rig::Rig;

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
        catch_interrupts();
        libtest_mimic::run(&arguments, self.trials).exit_code()
    }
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
