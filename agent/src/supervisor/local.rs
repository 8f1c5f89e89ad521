//! Jobs that are the agent's own children, as those of `lockstep run` and `corun` are.

use std::ffi::OsStr;

use lockstep_model::{Exit, Launch, ToController};
use lockstep_observe::JOB_VARIABLE;
use lockstep_sys::clock::now;

use super::job::{Launched, Leader};
use super::rank_search::RankSearch;
use super::{Event, Supervisor, runs_freely};
use crate::spawn::{self, LaunchError, Placement};
use crate::time_slicer::SlicerCommand;

impl Supervisor {
    pub(super) fn launch(&mut self, launch: &Launch) {
        if let Err(LaunchError { exit_code, reason }) = self.try_launch(launch) {
            let job = launch.job;
            self.observer.finish(job);
            self.tell_engine(SlicerCommand::Retire(job));
            self.facts.push(ToController::LaunchFailed { job, exit_code, reason });
        }
    }

    fn try_launch(&mut self, launch: &Launch) -> Result<(), LaunchError> {
        let job = launch.job;
        let preloaded = match &self.caller {
            Some(caller) => caller.environment.get(OsStr::new("LD_PRELOAD")).cloned(),
            None => std::env::var_os("LD_PRELOAD"),
        };
        let environment = self.observer.prepare(job, preloaded);
        let mark = environment.iter().find(|(name, _)| name == JOB_VARIABLE);
        let mark = mark.map(|(_, value)| value.to_string_lossy().into_owned()).unwrap_or_default();
        self.tell_engine(SlicerCommand::Admit(job));
        let placement = match self.sharing.as_ref().map(|sharing| sharing.freezer.add_child(job)) {
            Some(Ok(placement)) => placement,
            Some(Err(cause)) => {
                self.facts.push(runs_freely(job, &cause));
                Placement::Here
            }
            None => Placement::Here,
        };
        // The waiter starts first, so that no job is launched that we could not wait for.
        let (send_pid, pid) = std::sync::mpsc::sync_channel(1);
        let events = self.events.clone();
        let wait = move || {
            let Ok(pid) = pid.recv() else { return };
            // Only a lost `SIGCHLD` disposition fails; the job is then gone, in a way unknown.
            let exit = spawn::wait_for_exit(pid).unwrap_or(Exit::Code(u8::MAX));
            let _ = events.send(Event::Exited(job, exit, now()));
        };
        std::thread::Builder::new().name(format!("job-{job}")).spawn(wait).map_err(|error| {
            LaunchError { exit_code: 126, reason: format!("cannot start a thread: {error}") }
        })?;

        let began = now();
        let leader = spawn::spawn(launch, environment, placement, self.caller.as_ref())?;
        self.observer.follow(job, leader.id());
        let _ = send_pid.send(leader.id());
        let described = (launch.flagged, launch.inherited);
        let search = RankSearch::start(leader.id(), mark, self.observer.shim().1.map(Into::into));
        let mut launched = Launched::new(Leader::Child(leader), described, began, now());
        launched.search = search.ok();
        self.jobs.insert(job, launched);
        self.announce(job);
        Ok(())
    }
}
