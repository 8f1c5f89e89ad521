//! `lockstep jobs`.

use std::collections::HashMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use lockstep_model::{Accuracy, JobId, JobInfo, Reply, Request, Selection};
use lockstep_place::hostlist;
use lockstep_sys::users::user_name;
use lockstep_text::figures::{clock, percent};
use lockstep_text::table::{Column, Table};
use lockstep_text::terminal::{fit, say};
use nix::unistd::{User, getuid};

use super::job_id::job_id;
use super::json::JsonFlag;
use crate::client::{Client, unexpected};

const NAME_WIDTH: usize = 24;

#[derive(clap::Args)]
pub struct Args {
    /// Only these jobs, whether or not they have ended
    #[arg(value_name = "JOB", value_parser = job_id, value_delimiter = ',')]
    jobs: Vec<JobId>,
    /// Also list jobs that have ended, the latest first
    #[arg(short, long)]
    all: bool,
    /// Only this user's jobs
    #[arg(short, long, value_parser = uid)]
    user: Option<u32>,
    /// Only your own
    #[arg(long, conflicts_with = "user")]
    me: bool,
    /// The most jobs to list, up to 20,000
    #[arg(long, value_name = "N", default_value_t = 1000)]
    limit: usize,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    client: Client,
}

fn uid(name: &str) -> Result<u32> {
    let named = User::from_name(name).ok().flatten().map(|user| user.uid.as_raw());
    named.or_else(|| name.parse().ok()).context("there is no such user")
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let uid = args.user.or(args.me.then(|| getuid().as_raw()));
    let selection = Selection { ids: args.jobs.clone(), uid, ended: args.all, limit: args.limit };
    let listing = match args.client.request(Request::Jobs(selection))? {
        Reply::Jobs(listing) => listing,
        other => return unexpected(&other),
    };
    args.json.print(&listing, || table(&listing.jobs))?;
    if listing.omitted > 0 && !args.json.is_set {
        say(format_args!(
            "and {} more; raise --limit, or choose with --me or --user",
            listing.omitted
        ));
    }
    Ok(ExitCode::SUCCESS)
}

fn table(jobs: &[JobInfo]) -> String {
    let titles =
        ["JOB", "NAME", "USER", "STATE", "TIME", "LIMIT", "RANKS", "EFFICIENCY", "NODES (REASON)"];
    let mut names = HashMap::new();
    let rows =
        jobs.iter().map(|job| row(job, names.entry(job.uid).or_insert_with(|| user_name(job.uid))));
    Table::new(titles.map(Column::left), rows).to_string()
}

fn row(job: &JobInfo, user: &str) -> [String; 9] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let efficiency = job
        .detail
        .as_ref()
        .and_then(|it| Some(Accuracy::exact_if(it.exact).mark(percent(it.efficiency?.parallel))));
    let exit = job.exit_code.filter(|&code| code != 0).map(|code| format!("exit {code}"));
    let reason = job.reason.clone().or(exit).map(|reason| format!("({reason})"));
    let nodes = Some(hostlist::compress(&job.nodes)).filter(|list| !list.is_empty());
    [
        job.id.to_string(),
        fit(&job.name, NAME_WIDTH),
        user.into(),
        job.state.name().into(),
        or_dash(job.elapsed_s.map(|elapsed| clock(elapsed as u64))),
        or_dash(job.time_limit_s.map(clock)),
        or_dash(job.needs.ranks.map(|ranks| ranks.to_string())),
        or_dash(efficiency),
        nodes.into_iter().chain(reason).collect::<Vec<_>>().join(" "),
    ]
}
