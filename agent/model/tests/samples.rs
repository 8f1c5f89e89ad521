//! Messages as released programs send them. A line of a sample file never changes.

use lockstep_model::look::{Collective, Communicator, Peer, Stance};
use lockstep_model::{
    Accuracy, Act, Answer, Down, Envelope, Exit, Hello, JobState, NodeState, Phase, Question,
    Reply, Request, Response, Route, StopWith, ToAgent, ToController, Up, Welcome,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

fn samples() -> impl Iterator<Item = (&'static str, &'static str)> {
    let files = [include_str!("version-1.txt"), include_str!("version-1-more.txt")];
    files.into_iter().flat_map(str::lines).map(|line| line.split_once(' ').unwrap())
}

fn again<T: Serialize + DeserializeOwned>(json: &str) -> Value {
    let message: T = serde_json::from_str(json).unwrap_or_else(|error| panic!("{error}: {json}"));
    serde_json::to_value(message).unwrap()
}

/// A later release may add fields, and nothing else.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| keeps(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn version_1_is_read_and_written_as_it_was() {
    for (kind, json) in samples() {
        let written = match kind {
            "Hello" => again::<Hello>(json),
            "Welcome" => again::<Welcome>(json),
            "Up" => again::<Up>(json),
            "Down" => again::<Down>(json),
            "Envelope" => again::<Envelope>(json),
            "Response" => again::<Response>(json),
            "JobStates" => again::<Vec<JobState>>(json),
            "NodeStates" => again::<Vec<NodeState>>(json),
            "Phases" => again::<Vec<Phase>>(json),
            "Stances" => again::<Vec<Stance>>(json),
            "Peers" => again::<Vec<Peer>>(json),
            "Communicators" => again::<Vec<Communicator>>(json),
            "Collectives" => again::<Vec<Collective>>(json),
            other => panic!("{other} is no kind of message"),
        };
        assert!(keeps(&written, &serde_json::from_str(json).unwrap()), "{json}\nbecame\n{written}");
    }
}

/// Whether a `T` of this variant is anywhere in `value`.
fn holds<T: DeserializeOwned>(value: &Value, variant: &str) -> bool {
    let is_named = value == variant || value.get(variant).is_some();
    let inner = value.as_array().into_iter().flatten();
    let mut inner = inner.chain(value.as_object().into_iter().flat_map(|it| it.values()));
    (is_named && T::deserialize(value).is_ok()) || inner.any(|it| holds::<T>(it, variant))
}

fn assert_sampled<T: DeserializeOwned>() {
    let all: Value = samples().map(|(_, json)| json.parse::<Value>().unwrap()).collect();
    // Serde's refusal of an unknown variant lists the known ones.
    let refusal = T::deserialize(Value::from("?")).err().unwrap().to_string();
    let variants: Vec<&str> = refusal.split('`').skip(3).step_by(2).collect();
    assert!(variants.len() > 1, "{refusal}");
    for variant in variants {
        let name = std::any::type_name::<T>();
        assert!(holds::<T>(&all, variant), "add a sample of {name}::{variant}");
    }
}

#[test]
fn every_variant_has_a_sample() {
    macro_rules! check {
        ($($kind:ty),*) => { $(assert_sampled::<$kind>();)* };
    }
    check!(Up, Down, ToAgent, ToController, Request, Reply, Question, Answer, Act);
    check!(Exit, StopWith, JobState, NodeState, Phase, Route, Accuracy);
    check!(Stance, Peer, Communicator, Collective);
}

#[test]
fn fields_of_a_later_release_are_ignored() {
    let later = r#"{"Order":{"Track":{"job":9,"local":"a","adopted":true,"novelty":[1]}}}"#;
    assert_eq!(again::<Down>(later)["Order"]["Track"]["job"], 9);
}
