//! Combines the user's request for a batch job with the site's settings. Pure.

use std::time::Duration;

use anyhow::{Result, ensure};
use lockstep_config::SiteSettings;
use lockstep_config::keys::MandatoryArg;
use lockstep_config::values::WholeNumber;
use lockstep_launcher::slurm_options::{SbatchCores, SbatchRequest};

use super::allocation::working_nodes;

/// The batch job that the user asks for. The site's settings fill in what is left open.
#[derive(Default, PartialEq)]
pub struct BatchRequest {
    pub nodes: Option<u32>,
    pub cores: Option<u32>,
    pub queue: Option<String>,
    pub account: Option<String>,
    /// More options for `sbatch`, as the user wrote them.
    pub sbatch: Vec<String>,
}

impl BatchRequest {
    pub fn asks_for_anything(&self) -> bool {
        *self != Self::default()
    }

    /// The options for `sbatch`. Fails if a flag that the site requires is missing.
    pub fn options(&self, time: Option<Duration>, settings: &SiteSettings) -> Result<Vec<String>> {
        let queue = self.queue.as_deref().or(settings.access.default_queue.as_deref());
        let missing = settings.access.mandatory_args.iter().filter_map(|arg| match arg {
            MandatoryArg::Account => self.account.is_none().then_some("--account"),
            MandatoryArg::Project => self.account.is_none().then_some("--project"),
            MandatoryArg::Queue => queue.is_none().then_some("--queue"),
            MandatoryArg::Nodes => self.nodes.or(self.cores).is_none().then_some("--nodes"),
            MandatoryArg::Time => time.is_none().then_some("--time"),
        });
        let (site, missing) = (settings.site(), Vec::from_iter(missing));
        ensure!(missing.is_empty(), "site {site} needs {}", missing.join(" and "));

        let nodes = self.nodes.or(self.cores.is_none().then_some(1));
        let request = SbatchRequest {
            name: "lockstep-pilot",
            nodes,
            cores: self.cores_on(nodes, settings)?,
            gpus_per_node: settings
                .resource
                .gpus_per_node
                .map(WholeNumber::get)
                .filter(|&gpus| gpus > 0),
            time_limit: time,
            partition: queue,
            account: self.account.as_deref(),
        };
        let defaults: Vec<_> =
            settings.access.submit_options.iter().map(|it| it.to_string()).collect();
        Ok(request.options(&defaults, &self.sbatch))
    }

    /// The cores to ask for, after checking that so many nodes are enough.
    fn cores_on(&self, nodes: Option<u32>, settings: &SiteSettings) -> Result<SbatchCores> {
        let each = settings.resource.cores_per_node.map(WholeNumber::get);
        if let Some(nodes) = nodes {
            let _ = working_nodes(nodes as usize, settings)?;
        }
        if let Some(((cores, nodes), each)) = self.cores.zip(nodes).zip(each) {
            let most = u64::from(nodes) * each;
            ensure!(u64::from(cores) <= most, "--nodes {nodes} has {most} cores, not {cores}");
        }
        Ok(match (self.cores, each) {
            (Some(cores), _) => SbatchCores::Total(cores),
            (None, Some(each)) => SbatchCores::PerNode(each),
            (None, None) => SbatchCores::WholeNodes,
        })
    }
}

#[cfg(test)]
mod tests {
    use lockstep_config::{ConfigChoice, ConfigDocument, SiteCatalog};

    use super::*;

    fn options(site: &str, request: BatchRequest, seconds: Option<u64>) -> Result<String> {
        let bytes = format!(r#"{{"default": "x", "x": {site}}}"#).into();
        let catalog =
            SiteCatalog::shipped().with(vec![ConfigDocument { name: "resource".into(), bytes }])?;
        let settings = catalog.resolve(&ConfigChoice::default())?;
        Ok(request.options(seconds.map(Duration::from_secs), &settings)?[3..].join(" "))
    }

    #[test]
    fn the_site_fills_in_the_request() {
        let site = r#"{"resource": {"cores_per_node": 32, "gpus_per_node": 2},
            "access": {"default_queue": "short", "submit_options": ["--qos=a"]}}"#;
        let request = BatchRequest {
            nodes: Some(4),
            sbatch: vec!["--qos=b".into()],
            ..BatchRequest::default()
        };
        assert_eq!(
            options(site, request, Some(61)).unwrap(),
            "--qos=a --nodes=4 --ntasks-per-node=32 --ntasks-per-core=1 --gpus-per-node=2 --time=2 \
             --partition=short --qos=b"
        );
        let crowded = BatchRequest { nodes: Some(1), cores: Some(33), ..BatchRequest::default() };
        assert!(options(site, crowded, None).is_err());
    }

    #[test]
    fn an_unknown_machine_gives_whole_nodes() {
        assert_eq!(options("{}", BatchRequest::default(), None).unwrap(), "--nodes=1 --exclusive");
    }

    #[test]
    fn mandatory_fields_are_named() {
        let site = r#"{"access": {"mandatory_args": ["account", "nodes", "time"]}}"#;
        let error = options(site, BatchRequest { cores: Some(2), ..BatchRequest::default() }, None);
        assert_eq!(error.unwrap_err().to_string(), "site x needs --account and --time");
    }
}
