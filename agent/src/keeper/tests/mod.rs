//! A keeper outlives an upgrade, so the first release's files and messages must still be understood.
//! None of these samples ever changes.

use std::fs;
use std::time::Duration;

use lockstep_model::{Allocation, Exit, JobId, Peer, StopWith};
use lockstep_wire::frames::{self, Reader};
use lockstep_wire::socket;
use serde_json::{Value, from_str, json, to_string};

use super::link;
use super::messages::{KeeperCall, KeeperOrder, KeeperResult, KeeperStatus, Ticket};

const RECORD: &str = include_str!("record-1.json");

/// A state directory with one job, and the socket of its keeper.
fn state_with(record: &str) -> (tempfile::TempDir, std::os::unix::net::UnixListener) {
    let state = tempfile::tempdir().unwrap();
    let directory = state.path().join("jobs/job-7-aa2cf3a4f8fcdbe9");
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("record.json"), record).unwrap();
    (state, socket::listen(&directory.join("keeper.sock")).unwrap())
}

#[tokio::test]
async fn a_keeper_that_hangs_up_is_called_again_and_misses_no_order() {
    let mut record: Value = from_str(RECORD).unwrap();
    (record["cgroups"], record["scratch"]) = (json!({}), json!(""));
    let (state, keeper) = state_with(&record.to_string());
    let keeper = tokio::net::UnixListener::from_std(keeper).unwrap();
    let (tell, mut heard) = tokio::sync::mpsc::unbounded_channel();
    let orders = link::recover(state.path()).remove(0).attend(move |it| tell.send(it).unwrap());
    orders.send(KeeperOrder::Kill).unwrap();

    let hang_up_twice = async {
        for _ in 0..2 {
            keeper.accept().await.unwrap();
        }
        keeper.accept().await.unwrap().0
    };
    let mut stream = tokio::select! {
        status = heard.recv() => panic!("it was given up: {status:?}"),
        stream = hang_up_twice => stream,
    };
    frames::send(&mut stream, &KeeperStatus::default()).await.unwrap();
    let mut reader = Reader::new(stream, 100);
    assert!(matches!(reader.next().await, Ok(KeeperCall::Attend)));
    assert!(matches!(reader.next().await, Ok(KeeperOrder::Kill)));
    assert_eq!(heard.recv().await, Some(Some(KeeperStatus::default())));

    drop((keeper, reader));
    assert_eq!(heard.recv().await, Some(None));
    assert_eq!(fs::read_dir(state.path().join("jobs")).unwrap().count(), 0);
}

#[test]
fn a_record_of_version_1_leads_to_its_keeper() {
    let (state, _keeper) = state_with(RECORD);
    let [link::KeeperContact { record, .. }] = &link::recover(state.path())[..] else { panic!() };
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
    let allocation: Allocation = from_str(include_str!("allocation-1.json")).unwrap();
    let [share] = &allocation.shares[..] else { panic!() };
    assert_eq!((&*share.node, share.ranks, &share.cores[1].cpus[..]), ("n1", 2, &[1][..]));
    assert!(allocation.has_ranks && allocation.cores_per_rank == 1);
}

#[test]
fn a_keeper_of_version_1_gets_the_messages_that_it_knows() {
    let calls = [KeeperCall::Attend, KeeperCall::Ticket("n2".into())];
    assert_eq!(to_string(&calls).unwrap(), r#"["Attend",{"Ticket":"n2"}]"#);
    let peer = Peer { node: "n2".into(), address: "10.0.0.2:40000".parse().unwrap() };
    let orders = [
        KeeperOrder::Begin(vec![peer]),
        KeeperOrder::Signal(15),
        KeeperOrder::Kill,
        KeeperOrder::Dismiss,
    ];
    assert_eq!(
        to_string(&orders).unwrap(),
        r#"[{"Begin":[{"node":"n2","address":"10.0.0.2:40000"}]},{"Signal":15},"Kill","Dismiss"]"#
    );
    use super::rsh_frames::{COMMAND, ERRORS, EXIT, INPUT, OUTPUT};
    assert_eq!(&[COMMAND, INPUT, OUTPUT, ERRORS, EXIT], b"cioex");
}

#[test]
fn a_keeper_of_version_1_is_understood() {
    let address = "10.0.0.2:40000".parse().unwrap();
    let status = r#"{"address":"10.0.0.2:40000","begun":true,
        "end":{"exit":{"Code":3},"wall":{"secs":4,"nanos":0},"trouble":"out of memory"}}"#;
    let (wall, trouble) = (Duration::from_secs(4), Some("out of memory".into()));
    let end = Some(KeeperResult { exit: Exit::Code(3), wall, trouble });
    assert_eq!(
        from_str::<KeeperStatus>(status).unwrap(),
        KeeperStatus { address: Some(address), begun: true, end }
    );
    let ticket = r#"{"Ok":{"address":"10.0.0.2:40000","key":"PEM"}}"#;
    let ticket = from_str::<Result<Ticket, String>>(ticket).unwrap().unwrap();
    assert_eq!((ticket.address, &*ticket.key), (address, "PEM"));
}
