//! Just enough HTTP and Prometheus text to read an exporter.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// The counter of calls, by job and function.
pub const CALLS: &str = "lockstep_mpi_calls_total";

/// Fetches a page. It uses HTTP/1.0, so that the response is not chunked.
pub fn get(address: &str, path: &str) -> Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("not an HTTP response")?;
    ensure!(head.split(' ').nth(1) == Some("200"), "{path} gave {head}");
    Ok(body.into())
}

/// One sample in Prometheus's text format.
#[derive(Debug)]
pub struct MetricSample {
    /// The metric's name.
    pub name: String,
    /// The labels, with their values still escaped.
    pub labels: BTreeMap<String, String>,
    /// The sample's value.
    pub value: f64,
}

impl MetricSample {
    /// A label's value, which is empty if it is absent.
    pub fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }

    fn parse(line: &str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        let labels = (labels.trim_end_matches("\"}").split("\","))
            .filter_map(|pair| pair.split_once("=\""))
            .map(|(name, value)| (name.into(), value.into()));
        Some(Self { name: name.into(), labels: labels.collect(), value: value.parse().ok()? })
    }
}

/// One scrape.
#[derive(Debug)]
pub struct Scrape(pub Vec<MetricSample>);

impl Scrape {
    /// Fetches the metrics from an exporter.
    pub fn fetch(address: &str) -> Result<Self> {
        Self::parse(&get(address, "/metrics")?)
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        let samples = lines.map(|line| MetricSample::parse(line).context(line.to_owned()));
        Ok(Self(samples.collect::<Result<_>>()?))
    }

    /// The samples of one metric.
    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a MetricSample> {
        self.0.iter().filter(move |sample| sample.name == name)
    }

    /// The sum of one metric's samples.
    pub fn sum(&self, name: &str) -> f64 {
        self.named(name).map(|sample| sample.value).sum()
    }

    /// A metric's values, by job and then by function.
    pub fn by_job(&self, name: &str) -> BTreeMap<String, BTreeMap<String, f64>> {
        let mut jobs = BTreeMap::<String, BTreeMap<String, f64>>::new();
        for sample in self.named(name) {
            let job = jobs.entry(sample.label("job_id").into()).or_default();
            *job.entry(sample.label("function").into()).or_default() += sample.value;
        }
        jobs
    }
}
