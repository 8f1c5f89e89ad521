//! Fuzz targets for the messages of daemons and clients. Each line of the input is a type's name
//! and a message in JSON.

use std::time::Duration;

use lockstep_model::inspection::Inspection;
use lockstep_model::verdict::HangDiagnosis;
use lockstep_model::{
    AgentMessage, Answer, ClusterEvent, ClusterOrder, ControllerMessage, Envelope, Hello,
    JobSummary, JobTotals, Progress, Request, Response, Script, Time, User,
};
use lockstep_sched::Policy;
use lockstep_sched::cluster::{
    Cluster, ClusterEffect, ClusterJob, ClusterSettings, NodeIndex, StoredState,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn messages(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().map(|line| line.split_once(' ').unwrap_or((line, "")))
}

/// Decodes a message, and checks that encoding and decoding it again gives the same value.
fn decode<T: Serialize + DeserializeOwned + PartialEq>(json: &str) -> Option<T> {
    let message: T = serde_json::from_str(json).ok()?;
    let again = serde_json::to_string(&message).expect("it is JSON");
    assert!(serde_json::from_str::<T>(&again).is_ok_and(|again| again == message), "{again}");
    Some(message)
}

/// Decodes messages, and runs the calculations that their receivers would.
pub fn wire(text: &str) {
    let (mut totals, mut inspections) = (Vec::new(), Vec::new());
    for (kind, json) in messages(text) {
        match kind {
            "Agent" => match decode(json) {
                Some(AgentMessage::Event(ClusterEvent::Ended(it))) => totals.push(it.totals),
                Some(AgentMessage::Answer(_, Ok(Answer::Jobs(jobs)))) => {
                    totals.extend(jobs.into_iter().map(|part| part.totals));
                }
                Some(AgentMessage::Answer(_, Ok(Answer::Inspection(Some((_, inspection)))))) => {
                    inspections.push(inspection)
                }
                _ => {}
            },
            "Controller" => {
                if let Some(ControllerMessage::Order(ClusterOrder::Plans(plans))) = decode(json) {
                    let [here, there] = [81, 9].map(|seconds| Time(Duration::from_secs(seconds)));
                    for plan in plans.plans {
                        let _ = plan.translated(here, there).turn_at(there);
                    }
                }
            }
            "Hello" => _ = decode::<Hello>(json).map(|hello| hello.check()),
            "Envelope" => _ = decode::<Envelope>(json),
            "Response" => _ = decode::<Response>(json),
            _ => {}
        }
    }
    let ranks: usize = totals.iter().map(|part| part.ranks.len()).sum();
    let (all, coverage) = JobTotals::merge(totals);
    assert_eq!(all.ranks.len(), ranks);
    let _ = (JobSummary::of(&all, coverage), Progress::of(&all).efficiency());
    let _ = HangDiagnosis::all(&Inspection::merge(inspections));
}

/// Drives the cluster scheduler. A second passes after each line. A `Node` line switches to the
/// next connected node, and `Leave` disconnects the current one.
pub fn cluster(text: &str) {
    let settings = ClusterSettings {
        policy: Policy::Adaptive,
        slice: Duration::from_millis(100),
        share: 2,
        node_timeout: Duration::from_secs(3),
        max_queued: 100,
        adopts: true,
        operator: 0,
    };
    // These ids match the messages in the seed files.
    let stored = StoredState { cluster: 99, last_id: 6, ..StoredState::default() };
    let mut cluster = Cluster::new(settings, stored).expect("the slice is sound");
    let mut nodes: Vec<NodeIndex> = Vec::new();
    for (second, (kind, json)) in (1..).zip(messages(text)) {
        cluster.set_time(Time(Duration::from_secs(second)), second as f64);
        match (kind, nodes.last().copied()) {
            ("Hello", _) => {
                let joined = serde_json::from_str(json).ok().and_then(|it| cluster.join(it).ok());
                nodes.retain(|&node| Some(node) != joined);
                nodes.extend(joined);
            }
            ("Node", Some(_)) => nodes.rotate_left(1),
            ("Leave", _) => nodes.pop().into_iter().for_each(|node| cluster.leave(node)),
            ("Agent", Some(node)) => match serde_json::from_str(json) {
                Ok(AgentMessage::Event(event)) => cluster.handle_event(node, event),
                Ok(AgentMessage::Ping { clock_error, .. }) => {
                    cluster.set_clock_error(node, clock_error)
                }
                Ok(AgentMessage::Request(_, user, request)) => serve(&mut cluster, user, *request),
                _ => {}
            },
            ("Envelope", _) => {
                if let Ok(Envelope { request, .. }) = serde_json::from_str(json) {
                    serve(&mut cluster, User { uid: 1000, ..User::default() }, request);
                }
            }
            _ => {}
        }
        turn(&mut cluster);
    }
}

fn serve(cluster: &mut Cluster, user: User, request: Request) {
    match request {
        Request::Submit(submission, _) => _ = cluster.submit(user, *submission, 0),
        Request::Act(job, act) => _ = cluster.act(user.uid, job, act),
        Request::Drain(names, reason) => _ = cluster.drain(0, &names, reason),
        Request::Jobs(selection) => _ = cluster.select(&selection),
        _ => {}
    }
}

/// One iteration of the controller's loop. Checks that stored jobs and listings can be decoded
/// again.
fn turn(cluster: &mut Cluster) {
    cluster.tick();
    for job in cluster.changes().into_iter().flat_map(|changes| changes.jobs) {
        let stored = serde_json::to_string(job).expect("it is JSON");
        serde_json::from_str::<ClusterJob>(&stored).expect("a stored job opens");
    }
    cluster.saved();
    cluster.schedule(|choice| Some(choice.candidates[..choice.count].to_vec()));
    for effect in cluster.effects() {
        if let ClusterEffect::Prepare(job) = effect {
            cluster.launch_requests(job, &Script::default(), 0, "");
        }
    }
    for job in cluster.placed().chain(cluster.queued()) {
        let listed = serde_json::to_string(&cluster.describe(0, job)).expect("it is JSON");
        serde_json::from_str::<lockstep_model::JobInfo>(&listed).expect("a client reads a listing");
    }
    assert!(cluster.nodes().all(|node| node.busy_cores <= node.cores));
}
