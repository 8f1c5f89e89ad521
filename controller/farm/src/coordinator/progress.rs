//! Shows a running farm: a log of task starts and ends, and on a terminal a progress bar.
//!
//! Write errors are ignored, because a closed pipe or terminal is no reason to stop a farm.

use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use lockstep_text::figures::{elapsed, plural};

use crate::options::{FarmMode, FarmOptions, Warn};
use crate::output::directory::{Outdir, cannot_write};
use crate::output::summary::{self, FarmSummary, TaskCounts};
use crate::process::signals::signal_name;
use crate::protocol::{TaskAssignment, TaskEnd};

/// How often the log gets a status line, which shows that a farm of long tasks is alive.
const STATUS_INTERVAL: Duration = Duration::from_secs(60);
const MAX_FAILURES_SHOWN: usize = 10;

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

    fn draw_on(&self, bar: &ProgressBar) {
        let TaskCounts { total, done, failed, .. } = self.counts;
        bar.update(|state| {
            state.set_len(total.max(1) as u64);
            state.set_pos((done + failed) as u64);
        });
        bar.set_message(self.describe());
    }
}

/// An empty bar, which clears its line when dropped. A narrow terminal cuts its message short.
fn new_bar(target: ProgressDrawTarget) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:20} {wide_msg}").expect("the template is valid");
    ProgressBar::with_draw_target(None, target).with_style(style)
}

pub struct ProgressDisplay<'a> {
    options: &'a FarmOptions,
    say: Warn<'a>,
    log: Option<BufWriter<Box<dyn Write>>>,
    /// Hidden unless standard error is a terminal that can redraw a line.
    bar: ProgressBar,
    began: Instant,
    next_status: Instant,
    failures: usize,
}

impl<'a> ProgressDisplay<'a> {
    pub fn open(options: &'a FarmOptions, say: Warn<'a>) -> Result<Self> {
        let bar = new_bar(ProgressDrawTarget::stderr());
        let log: Option<Box<dyn Write>> = match &options.logs {
            Some(path) => Some(Box::new(File::create(path).with_context(|| cannot_write(path))?)),
            None if options.json || !bar.is_hidden() && io::stdout().is_terminal() => None,
            None => Some(Box::new(io::stdout())),
        };
        let (log, began) = (log.map(BufWriter::new), Instant::now());
        let next_status = began + STATUS_INTERVAL;
        Ok(Self { options, say, log, bar, began, next_status, failures: 0 })
    }

    pub fn warn(&self, text: &str) {
        self.bar.suspend(|| (self.say)(text));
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
        if !self.bar.is_hidden() {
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
        progress.draw_on(&self.bar);
    }

    pub fn finish(mut self, summary: &FarmSummary, outdir: &Outdir) -> Result<()> {
        self.bar.finish_and_clear();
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
            self.warn("run the same command again to resume");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use indicatif::InMemoryTerm;

    use super::*;

    fn screen(columns: u16, seconds_left: Option<f64>) -> String {
        let terminal = InMemoryTerm::new(3, columns);
        let bar = new_bar(ProgressDrawTarget::term_like(Box::new(terminal.clone())));
        let counts = TaskCounts { total: 8, done: 3, failed: 1, unfinished: 4 };
        FarmProgress { counts, running: 2, seconds_left }.draw_on(&bar);
        terminal.contents()
    }

    #[test]
    fn the_bar_shows_the_time_left_once_it_is_known() {
        assert_eq!(screen(80, None), "██████████░░░░░░░░░░ 3/8 done · 1 failed · 2 running");
        assert!(screen(80, Some(124.2)).ends_with("2 running · about 2 min 5 s left"));
    }

    #[test]
    fn a_narrow_terminal_cuts_the_line_instead_of_wrapping_it() {
        assert_eq!(screen(40, None), "██████████░░░░░░░░░░ 3/8 done · 1 failed");
    }
}
