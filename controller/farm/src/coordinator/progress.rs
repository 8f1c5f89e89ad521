//! Shows a running farm: a log of task starts and ends, and on a terminal a progress bar.
//!
//! Write errors are ignored, because a closed pipe or terminal is no reason to stop a farm.

use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lockstep_text::figures::{elapsed, plural};

use crate::options::{FarmMode, FarmOptions, Warn};
use crate::output::directory::{Outdir, cannot_write};
use crate::output::summary::{self, FarmSummary, TaskCounts};
use crate::process::signals::signal_name;
use crate::protocol::{TaskAssignment, TaskEnd};

/// How often the log gets a status line, which shows that a farm of long tasks is alive.
const STATUS_INTERVAL: Duration = Duration::from_secs(60);
const MAX_FAILURES_SHOWN: usize = 10;
const BAR_CELLS: usize = 20;
const CLEAR_LINE: &str = "\r\x1b[K";

/// A snapshot of how far the farm has got.
pub struct FarmProgress {
    pub counts: TaskCounts,
    pub running: usize,
    pub seconds_left: Option<f64>,
}

impl FarmProgress {
    fn describe(&self) -> String {
        let TaskCounts { total, done, failed, .. } = self.counts;
        let failed = if failed > 0 { format!(" · {failed} failed") } else { String::new() };
        let left = self.seconds_left.map(|left| format!(" · about {} left", elapsed(left.ceil())));
        format!(
            "{done}/{total} done{failed} · {} running{}",
            self.running,
            left.unwrap_or_default()
        )
    }

    fn bar(&self) -> String {
        let TaskCounts { total, done, failed, .. } = self.counts;
        let full = (done + failed) * BAR_CELLS / total.max(1);
        format!("{}{} {}", "█".repeat(full), "░".repeat(BAR_CELLS - full), self.describe())
    }
}

pub struct ProgressDisplay<'a> {
    options: &'a FarmOptions,
    say: Warn<'a>,
    log: Option<BufWriter<Box<dyn Write>>>,
    has_bar: bool,
    began: Instant,
    next_status: Instant,
    failures: usize,
}

impl<'a> ProgressDisplay<'a> {
    pub fn open(options: &'a FarmOptions, say: Warn<'a>) -> Result<Self> {
        let has_bar =
            io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|it| it != "dumb");
        let log: Option<Box<dyn Write>> = match &options.logs {
            Some(path) => Some(Box::new(File::create(path).with_context(|| cannot_write(path))?)),
            None if options.json || has_bar && io::stdout().is_terminal() => None,
            None => Some(Box::new(io::stdout())),
        };
        let (log, began) = (log.map(BufWriter::new), Instant::now());
        let next_status = began + STATUS_INTERVAL;
        Ok(Self { options, say, log, has_bar, began, next_status, failures: 0 })
    }

    pub fn warn(&self, text: &str) {
        self.draw("");
        (self.say)(text);
    }

    /// With wrapping off, a narrow terminal cuts the line short.
    fn draw(&self, line: &str) {
        if self.has_bar {
            let _ =
                io::stderr().write_all(format!("{CLEAR_LINE}\x1b[?7l{line}\x1b[?7h").as_bytes());
        }
    }

    fn log(&mut self, line: Arguments) {
        let time = self.began.elapsed().as_secs_f64();
        if let Some(log) = &mut self.log
            && writeln!(log, "[{time:9.3}] {line}").is_err()
        {
            self.log = None;
        }
    }

    fn flush(&mut self) {
        if let Some(log) = &mut self.log
            && log.flush().is_err()
        {
            self.log = None;
        }
    }

    pub fn begin(&mut self, counts: TaskCounts, mode: FarmMode, cores: u32) {
        let (tasks, cores) = (plural(counts.total, "task"), plural(cores as usize, "core"));
        let (left, mode) = (counts.unfinished, mode.name());
        let line = match left {
            0 if counts.total > 0 => format!("nothing is left to run of {tasks}"),
            _ => format!("{left} of {tasks} to run, in {mode} mode on {cores}"),
        };
        self.log(format_args!("{line}"));
        if self.has_bar {
            self.warn(&line);
        }
    }

    pub fn started(&mut self, task: &TaskAssignment) {
        if self.log.is_none() {
            return;
        }
        let mut cores = task.cores.iter();
        let place = |(host, count): &(String, u32)| {
            let cpus = cores.by_ref().take(*count as usize).flatten().map(usize::to_string);
            match cpus.collect::<Vec<_>>().join(",") {
                unpinned if unpinned.is_empty() => host.clone(),
                cpus => format!("{host}:{cpus}"),
            }
        };
        let places = task.hosts.iter().map(place).collect::<Vec<_>>().join(" ");
        self.log(format_args!(
            "start {} on {} ({places})",
            task.id,
            plural(task.cores.len(), "core")
        ));
    }

    pub fn ended(
        &mut self,
        id: &str,
        end: &TaskEnd,
        seconds: f64,
        will_retry: bool,
        counts: TaskCounts,
    ) {
        let how = match end {
            TaskEnd::Exited(0) => "done".into(),
            TaskEnd::Exited(code) => format!("failed with code {code}"),
            TaskEnd::Signalled(signal) => format!("was ended by {}", signal_name(*signal)),
            TaskEnd::Crashed(_) => "crashed".into(),
            TaskEnd::TimedOut => "timed out".into(),
            TaskEnd::Stopped | TaskEnd::Broken(_) => "was stopped".into(),
        };
        let (ms, retry) = (seconds * 1e3, if will_retry { ", and will run again" } else { "" });
        let (ended, total) = (counts.done + counts.failed, counts.total);
        self.log(format_args!("end   {id} {how} after {ms:.0} ms{retry} ({ended}/{total})"));
        if *end != TaskEnd::Exited(0) {
            self.failures += 1;
            if self.failures <= MAX_FAILURES_SHOWN {
                let log = self.options.outdir.join(format!("per_job_logs/{id}_err.txt"));
                self.warn(&format!("task {id} {how}{retry}; see {}", log.display()));
            } else if self.failures == MAX_FAILURES_SHOWN + 1 {
                self.warn("more tasks have failed; failed_commands.txt lists them all");
            }
        }
    }

    pub fn show(&mut self, progress: &FarmProgress) {
        if Instant::now() >= self.next_status {
            self.next_status = Instant::now() + STATUS_INTERVAL;
            self.log(format_args!("{}", progress.describe()));
        }
        self.flush();
        self.draw(&progress.bar());
    }

    pub fn finish(mut self, summary: &FarmSummary, outdir: &Outdir) -> Result<()> {
        let TaskCounts { total, done, failed, unfinished } = summary.counts;
        let mut line = format!("{done} of {} done", plural(total, "task"));
        if failed > 0 {
            line += &format!(" · {failed} failed");
        }
        if unfinished > 0 {
            line += &format!(" · {unfinished} unfinished");
        }
        line = format!("{line} · {}", summary.figures());
        self.log(format_args!("{line}"));
        self.flush();
        if self.options.json {
            let _ = io::copy(&mut File::open(outdir.join(summary::FILE_NAME))?, &mut io::stdout());
        } else {
            self.warn(&line);
        }
        if unfinished > 0 {
            self.warn("run the same command again to go on");
        }
        Ok(())
    }
}

impl Drop for ProgressDisplay<'_> {
    fn drop(&mut self) {
        self.draw("");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_shows_the_time_left_once_it_is_known() {
        let counts = TaskCounts { total: 8, done: 3, failed: 1, unfinished: 4 };
        let bar = |seconds_left| FarmProgress { counts, running: 2, seconds_left }.bar();
        assert_eq!(bar(None), "██████████░░░░░░░░░░ 3/8 done · 1 failed · 2 running");
        assert!(bar(Some(124.2)).ends_with("2 running · about 2 min 5 s left"));
    }
}
