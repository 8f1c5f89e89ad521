//! The names that enums have in stored data and in `--json` output. They must never change.

use lockstep_model::inspection::{Collective, Communicator, WaitPeer, WaitState};
use lockstep_model::{Exit, JobState, NodeState, Phase, Route, StopWith, WithoutProbes};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Checks that each value in the array `json` is read as a `T`, and written back unchanged.
fn assert_names<T: Serialize + DeserializeOwned>(json: &str) {
    let read: Vec<T> = serde_json::from_str(json).unwrap_or_else(|error| panic!("{error}: {json}"));
    assert_eq!(serde_json::to_value(read).unwrap(), json.parse::<Value>().unwrap());
}

#[test]
fn enums_keep_their_names() {
    assert_names::<JobState>(
        r#"["pending","starting","running","suspended","observed","completing","completed","failed","cancelled","timeout","ended"]"#,
    );
    assert_names::<NodeState>(r#"["up","unreachable","down"]"#);
    assert_names::<Phase>(
        r#"["starting","computing","communicating","waiting","io","idle","frozen","finished"]"#,
    );
    assert_names::<WaitState>(
        r#"["blocked","polling","progressing","computing","asleep","in_io","stopped","frozen","frozen_by_other","starting","finalized","died","unknown"]"#,
    );
    assert_names::<WaitPeer>(r#"[{"rank":1},{"untranslated":1},"any","unknown"]"#);
    assert_names::<Communicator>(r#"["world","everyone",{"members":[0]},"unknown"]"#);
    assert_names::<Collective>(r#"["synchronising","loose"]"#);
    assert_names::<Exit>(r#"[{"Code":0},{"Signal":9}]"#);
    assert_names::<StopWith>(r#"["Freeze",{"Signal":10},"Never"]"#);
    assert_names::<Route>(r#"["ebpf","pmpi","sample"]"#);
    assert_names::<WithoutProbes>(r#"["debugger","limit","agent_stopped"]"#);
}
