//! Asks the daemon for the running jobs.

use std::collections::BTreeMap;

use anyhow::Result;
use lockstep_model::{Answer, JobTotals, NodeCoverage, Query};
use lockstep_sys::users::user_name;
use lockstep_text::figures::list;
use serde_json::{Value, json};

use super::job::TopJob;
use crate::client::Client;

/// The running jobs at one moment.
#[derive(Default)]
pub struct TopSnapshot {
    pub jobs: Vec<TopJob>,
    /// The nodes that did not answer. Their ranks are missing from the jobs.
    pub silent_nodes: Vec<String>,
}

impl TopSnapshot {
    pub fn warning(&self) -> Option<String> {
        let nodes = &self.silent_nodes;
        (!nodes.is_empty()).then(|| format!("{} did not answer.", list("Node", nodes)))
    }

    pub fn to_json(&self) -> Value {
        let jobs: Vec<Value> = self.jobs.iter().map(TopJob::to_json).collect();
        json!({"schema": 1, "jobs": jobs, "silent_nodes": self.silent_nodes})
    }
}

/// Fetches snapshots from a daemon.
pub struct TopSource {
    client: Client,
    /// Cached, because a user's name can come from a slow directory server.
    user_names: BTreeMap<u32, String>,
}

impl TopSource {
    pub fn new(client: Client) -> Self {
        Self { client, user_names: BTreeMap::new() }
    }

    /// The caller's jobs, or only those called `name`.
    pub fn fetch(&mut self, name: Option<&str>) -> Result<TopSnapshot> {
        let mut parts: BTreeMap<_, (u32, Vec<JobTotals>)> = BTreeMap::new();
        let mut silent_nodes = Vec::new();
        for (node, answer) in self.client.ask(name, Query::Live)? {
            let Ok(Answer::Jobs(jobs)) = answer else {
                silent_nodes.push(node);
                continue;
            };
            for part in jobs {
                let id = part.name();
                // Shorter ids sort first, so that job 9 comes before job 10.
                let (_, totals) = parts.entry((id.len(), id)).or_insert((part.uid, Vec::new()));
                totals.push(part.totals);
            }
        }
        let coverage =
            if silent_nodes.is_empty() { NodeCoverage::All } else { NodeCoverage::Uncertain };
        let jobs = parts.into_iter().map(|((_, id), (uid, parts))| {
            let user = self.user_names.entry(uid).or_insert_with(|| user_name(uid));
            TopJob::new(id, user.clone(), parts, coverage)
        });
        Ok(TopSnapshot { jobs: jobs.collect(), silent_nodes })
    }
}
