//! Every key that a document may have, as the field of a struct. Its `Default` has the built-in
//! values, and `lockstep config` lists the keys in the order of the fields.

#![expect(missing_docs, reason = "docs/configuration.md describes each key; a test checks that")]

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::endpoint::{FileSystem, JobManager, Lrms};
use crate::values::{
    BudgetText, EndpointUrl, HostPort, PathTemplate, PlainName, SbatchOption, VariableName,
    WholeNumber,
};

/// The version of the format, which a document may state as `schema`.
pub(crate) type FormatVersion = WholeNumber<1, 1>;

/// One site of a resource document.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SiteKeys {
    pub resource: ResourceKeys,
    pub access: AccessKeys,
    pub bootstrap: BootstrapKeys,
    pub service: ServiceKeys,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ResourceKeys {
    pub description: Option<String>,
    pub lrms: Option<Lrms>,
    pub cores_per_node: Option<WholeNumber<1, 65_535>>,
    pub gpus_per_node: Option<WholeNumber<0, 65_535>>,
    pub topology: Option<PathTemplate>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct AccessKeys {
    pub default_queue: Option<PlainName>,
    pub mandatory_args: Vec<MandatoryArg>,
    pub submit_options: Vec<SbatchOption>,
    /// Variants of [`EndpointKeys`]. Like every group of variants, they are read one by one.
    #[serde(rename = "schemas", skip_serializing)]
    _schemas: IgnoredAny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MandatoryArg {
    Account,
    Project,
    Queue,
    Nodes,
    Time,
}

/// The keys of one variant (a named set of values) in the `access.schemas` section.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct EndpointKeys {
    pub job_manager_endpoint: Option<EndpointUrl<JobManager>>,
    pub filesystem_endpoint: Option<EndpointUrl<FileSystem>>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct BootstrapKeys {
    pub valid_roots: Vec<PathTemplate>,
    pub default_sandbox_base: Option<PathTemplate>,
    pub program: Option<PathTemplate>,
    pub pre_bootstrap_0: Vec<String>,
    pub export_to_cu: Vec<VariableName>,
    #[serde(skip_serializing)]
    pub(crate) options: BTreeMap<String, OptionKeys>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct OptionKeys {
    pub pre_bootstrap_2: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceKeys {
    pub state_dir: Option<PathTemplate>,
    pub key_file: Option<PathTemplate>,
    pub controller: Option<HostPort>,
    pub listen: Option<HostPort>,
    pub agent_metrics: HostPort,
    pub controller_metrics: Option<HostPort>,
}

impl Default for ServiceKeys {
    fn default() -> Self {
        Self {
            state_dir: None,
            key_file: None,
            controller: None,
            listen: None,
            agent_metrics: HostPort("127.0.0.1:9464".into()),
            controller_metrics: None,
        }
    }
}

/// The keys of one variant (a named set of values) in the `config` section.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConfigKeys {
    pub scheduler: SchedulerName,
    pub placement: Option<PlacementName>,
    pub probe: ProbeName,
    pub budget: BudgetText,
    pub freezer: FreezerName,
    pub mpi_launch_method: Option<PathTemplate>,
    pub task_launch_method: Option<PathTemplate>,
}

impl Default for ConfigKeys {
    fn default() -> Self {
        Self {
            scheduler: SchedulerName::Adaptive,
            placement: None,
            probe: ProbeName::Auto,
            budget: BudgetText("1%".into()),
            freezer: FreezerName::Auto,
            mpi_launch_method: None,
            task_launch_method: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum SchedulerName {
    Adaptive,
    Gang,
    Serial,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum PlacementName {
    Default,
    Greedy,
    Balanced,
    Adaptive,
    Search,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ProbeName {
    Auto,
    Ebpf,
    Pmpi,
    Sample,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FreezerName {
    Auto,
    V2,
    V1,
    Signal,
}

/// The keys of one variant (a named set of values) in the `tuning` section.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct TuningKeys {
    pub timeslice_ms: WholeNumber<1>,
    pub report_interval_ms: Option<WholeNumber<1>>,
    pub max_series: WholeNumber<0>,
    pub max_series_per_user: WholeNumber<0>,
    pub task_retries: WholeNumber<0>,
    pub task_timeout_s: Option<WholeNumber<1>>,
    pub task_grace_s: WholeNumber<1>,
    pub stop_margin_s: WholeNumber<1>,
}

impl Default for TuningKeys {
    fn default() -> Self {
        Self {
            timeslice_ms: WholeNumber(100),
            report_interval_ms: None,
            max_series: WholeNumber(30_000),
            max_series_per_user: WholeNumber(10_000),
            task_retries: WholeNumber(0),
            task_timeout_s: None,
            task_grace_s: WholeNumber(5),
            stop_margin_s: WholeNumber(60),
        }
    }
}

/// `agent_0` of a variant of `layout`: the first node of an allocation.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "read only to be checked")]
pub(crate) struct FirstAgentKeys {
    pub target: Option<FirstTarget>,
    pub shared: Option<bool>,
    pub components: Option<ComponentKeys>,
}

/// The keys of `agent_1` and each later agent in a variant of `layout`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "read only to be checked")]
pub(crate) struct OtherAgentKeys {
    pub target: Option<OtherTarget>,
    pub shared: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FirstTarget {
    Local,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OtherTarget {
    Node,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "read only to be checked")]
pub(crate) struct ComponentKeys {
    pub controller: Option<ControllerKeys>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "read only to be checked")]
pub(crate) struct ControllerKeys {
    pub count: Option<WholeNumber<1, 1>>,
}

/// For a key of RADICAL-Pilot's RFC 5 that would have no effect in Lockstep, the reason.
pub(crate) fn why_refused(key: &str) -> Option<&'static str> {
    Some(match key {
        "python_dist" | "virtenv_mode" | "rp_version" => {
            "there is no Python to set up; bootstrap.program names the binary"
        }
        "max_io_loglength"
        | "bulk_collection_size"
        | "bulk_collection_time"
        | "db_poll_sleeptime" => "agents talk to the controller, with no database between",
        "cu_pre_exec" => "tasks inherit what pre_bootstrap_0 sets up",
        "spawner" => "there is one way to make a process",
        "bridges" => "an agent has one channel, with nothing to tune",
        "components" => "agent_0 hosts the controller, and the others are all alike",
        _ => return None,
    })
}
