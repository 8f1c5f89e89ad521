//! A keeper outlives an upgrade, so the first release's files and messages must stay in use.
//! None of these samples ever changes.

use std::fs;

use lockstep_wire::{Allocation, JobId, StopWith, socket};
use serde_json::{Value, from_str, to_string};

use super::*;

#[test]
fn a_record_of_version_1_leads_to_its_keeper() {
    const RECORD: &str = include_str!("tests/record-1.json");
    let state = tempfile::tempdir().unwrap();
    let directory = state.path().join("jobs/job-7-aa2cf3a4f8fcdbe9");
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("record.json"), RECORD).unwrap();
    let _keeper = socket::listen(&directory.join("keeper.sock")).unwrap();

    let [link::Contact { record, .. }] = &link::recover(state.path())[..] else { panic!() };
    assert_eq!((record.job, record.keeper), (JobId(7), 41));
    assert_eq!(record.description.stop(), StopWith::Signal(10));
    let (read, stored) =
        (serde_json::to_value(record).unwrap(), from_str::<Value>(RECORD).unwrap());
    for field in ["/cluster", "/scratch", "/cgroups/freezer", "/cgroups/cpuset", "/cgroups/memory"]
    {
        assert_eq!(read.pointer(field).unwrap(), stored.pointer(field).unwrap());
    }
}

#[test]
fn an_allocation_of_version_1_is_read() {
    let allocation: Allocation = from_str(include_str!("tests/allocation-1.json")).unwrap();
    let [share] = &allocation.shares[..] else { panic!() };
    assert_eq!((&*share.node, share.ranks, &share.cores[1].cpus[..]), ("n1", 2, &[1][..]));
    assert!(allocation.has_ranks && allocation.cores_per_rank == 1);
}

#[test]
fn a_keeper_of_version_1_is_spoken_to_in_its_own_words() {
    let calls = [Call::Attend, Call::Ticket("n2".into())];
    assert_eq!(to_string(&calls).unwrap(), r#"["Attend",{"Ticket":"n2"}]"#);
    let peer = Peer { node: "n2".into(), address: "10.0.0.2:40000".parse().unwrap() };
    let orders = [Order::Begin(vec![peer]), Order::Signal(15), Order::Kill, Order::Dismiss];
    assert_eq!(
        to_string(&orders).unwrap(),
        r#"[{"Begin":[{"node":"n2","address":"10.0.0.2:40000"}]},{"Signal":15},"Kill","Dismiss"]"#
    );
    use session::{COMMAND, ERRORS, EXIT, INPUT, OUTPUT};
    assert_eq!(&[COMMAND, INPUT, OUTPUT, ERRORS, EXIT], b"cioex");
}

#[test]
fn a_keeper_of_version_1_is_understood() {
    let address = "10.0.0.2:40000".parse().unwrap();
    let status = r#"{"address":"10.0.0.2:40000","begun":true,
        "end":{"exit":{"Code":3},"wall":{"secs":4,"nanos":0},"trouble":"out of memory"}}"#;
    let (wall, trouble) = (Duration::from_secs(4), Some("out of memory".into()));
    let end = Some(End { exit: Exit::Code(3), wall, trouble });
    assert_eq!(
        from_str::<Status>(status).unwrap(),
        Status { address: Some(address), begun: true, end }
    );
    let ticket = r#"{"Ok":{"address":"10.0.0.2:40000","key":"PEM"}}"#;
    let ticket = from_str::<Result<Ticket, String>>(ticket).unwrap().unwrap();
    assert_eq!((ticket.address, &*ticket.key), (address, "PEM"));
}
