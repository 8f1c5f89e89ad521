//! `lockstep top`: a live view of the running jobs.
//!
//! A thread fetches [`Scene`]s, the [`view`] turns the latest into lines, and the [`screen`] shows them.

mod detail;
mod job;
mod line;
mod list;
mod marks;
mod screen;
#[cfg(test)]
mod tests;
mod view;

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use lockstep_model::{Answer, JobTotals, Query};
use lockstep_sys::users::user_name;
use lockstep_text::figures::list as names;
use lockstep_text::terminal;

use self::job::Job;
use self::screen::Screen;
use self::view::{Key, View};
use crate::client::Client;

/// No refresh may keep the agents from their work.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

pub const EXAMPLES: &str = "\
Examples:
  lockstep top                   # all your jobs; Enter opens one, q quits
  lockstep top 42                # the ranks and calls of one job
  lockstep top | grep stalled    # one table, for scripts";

#[derive(clap::Args)]
pub struct Args {
    /// Begin with this job open
    job: Option<String>,
    /// The time between refreshes, from 100ms up; a bare number is milliseconds
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = lockstep_text::units::slice)]
    interval: Duration,
    /// Print the figures once, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

/// The jobs at one moment.
#[derive(Default)]
struct Scene {
    jobs: Vec<Job>,
    /// Nodes whose ranks are missing.
    silent: Vec<String>,
}

impl Scene {
    fn warning(&self) -> Option<String> {
        (!self.silent.is_empty())
            .then(|| format!("{} did not answer.", names("Node", &self.silent)))
    }
}

/// Where scenes come from.
struct Source {
    client: Client,
    job: Option<String>,
    /// A name can come from a slow directory server.
    users: BTreeMap<u32, String>,
}

impl Source {
    fn fetch(&mut self) -> Result<Scene> {
        let mut parts: BTreeMap<_, (u32, Vec<JobTotals>)> = BTreeMap::new();
        let mut silent = Vec::new();
        for (node, answer) in self.client.ask(self.job.as_deref(), Query::Live)? {
            let Ok(Answer::Jobs(jobs)) = answer else {
                silent.push(node);
                continue;
            };
            for part in jobs {
                let id = part.name();
                // Shorter first, so that numbers are in their order.
                let (_, totals) = parts.entry((id.len(), id)).or_insert((part.uid, Vec::new()));
                totals.push(part.into_totals());
            }
        }
        let jobs =
            parts.into_iter().map(|((_, id), (uid, parts))| Job::new(id, self.user(uid), parts));
        Ok(Scene { jobs: jobs.collect(), silent })
    }

    fn user(&mut self, uid: u32) -> String {
        self.users.entry(uid).or_insert_with(|| user_name(uid)).clone()
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut source = Source { client: args.client, job: args.job, users: BTreeMap::new() };
    let scene = source.fetch()?;
    let name = source.job.take();
    if let Some(name) = &name {
        ensure!(!scene.jobs.is_empty(), "you have no running job {name} with MPI ranks");
    }
    let can_draw = io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    if args.json {
        let document =
            serde_json::json!({"schema": 1, "jobs": scene.jobs, "silent_nodes": scene.silent});
        terminal::print(&format!("{document:#}\n"))?;
    } else if can_draw {
        let opened = name.and(scene.jobs.first()).map(|job| job.id.clone());
        watch(View::new(scene, opened), source, args.interval.max(SHORTEST_INTERVAL))?;
    } else {
        scene.warning().into_iter().for_each(terminal::say);
        let lines = list::lines(&scene.jobs, None);
        terminal::print(&lines.iter().map(|line| line.render(false) + "\n").collect::<String>())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Scenes come from another thread, so that a slow daemon never holds up a key.
fn watch(mut view: View, mut source: Source, interval: Duration) -> Result<()> {
    let screen = Screen::take()?;
    let (sender, scenes) = mpsc::sync_channel(1);
    let (mut bell, mut ring) = io::pipe()?;
    thread::spawn(move || {
        loop {
            thread::sleep(interval);
            let scene = source.fetch().map_err(|error| format!("{error:#}"));
            if sender.send(scene).is_err() || ring.write_all(&[0]).is_err() {
                return;
            }
        }
    });
    loop {
        let (width, height) = screen.size();
        screen.draw(&view.lines(width, height))?;
        for key in screen.wait(bell.as_fd())? {
            if key == Key::Quit {
                return Ok(());
            }
            view.press(key);
        }
        if let Ok(scene) = scenes.try_recv() {
            bell.read_exact(&mut [0])?;
            view.update(scene);
        }
    }
}
