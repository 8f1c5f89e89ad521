use lockstep_model::{Act, JobState, Submission, User};
use lockstep_sched::cluster::{Cluster, ClusterSettings};

use super::*;

const DAY: Duration = Duration::from_secs(86400);

fn open(directory: &Path) -> Result<(Store, Cluster)> {
    let (store, stored) = Store::open(directory, Retention { age: DAY, jobs: 2 })?;
    let (policy, slice) = (lockstep_sched::Policy::Gang, Duration::from_millis(100));
    let settings = ClusterSettings {
        policy,
        slice,
        share: 2,
        node_timeout: DAY,
        max_queued: 10,
        adopts: false,
        operator: 0,
    };
    Ok((store, Cluster::new(settings, stored)?))
}

fn kept(store: &Store) -> Vec<u64> {
    (1..=5).filter(|&id| store.job(JobId(id)).unwrap().is_some()).collect()
}

#[test]
fn ended_jobs_are_pruned_by_number_and_age_and_ids_are_not_reused() {
    let directory = tempfile::tempdir().unwrap();
    let (mut store, mut cluster) = open(directory.path()).unwrap();
    for number in 1..=5 {
        cluster.set_time(Default::default(), f64::from(number));
        let id = cluster.submit(User::default(), Submission::default(), 0).unwrap();
        (number > 1).then(|| cluster.act(0, id, Act::Cancel).unwrap());
        store.save(&cluster.changes().unwrap(), &[(id, Box::default())]).unwrap();
        cluster.saved();
    }
    assert!(store.script(JobId(1)).is_ok() && store.script(JobId(2)).is_err());
    store.prune(10.0).unwrap();
    assert_eq!(kept(&store), [1, 4, 5]);
    store.prune(6.0 + DAY.as_secs_f64()).unwrap();
    assert_eq!(kept(&store), [1]);

    drop(store);
    let (_store, mut cluster) = open(directory.path()).unwrap();
    assert_eq!(cluster.submit(User::default(), Submission::default(), 0), Ok(JobId(6)));
}

#[test]
fn a_store_of_version_1_opens_whole() {
    let directory = tempfile::tempdir().unwrap();
    Connection::open(directory.path().join(FILE))
        .unwrap()
        .execute_batch(include_str!("version-1.sql"))
        .unwrap();
    let (store, cluster) = open(directory.path()).unwrap();
    let ended = store.job(JobId(1)).unwrap().unwrap();
    assert_eq!((ended.state(), ended.submission.name.as_str()), (JobState::Completed, "ring"));
    assert_eq!(store.results(&ended).unwrap()[0].totals.ranks[0].calls["MPI_Send"].count, 21);
    assert_eq!(
        [2, 3].map(|id| cluster.job(JobId(id)).unwrap().state()),
        [JobState::Suspended, JobState::Pending]
    );
    assert_eq!(store.script(JobId(3)).unwrap().command, ["true".into()]);
    assert!(cluster.nodes().all(|node| node.drained && node.busy_cores == 1));
}

#[test]
fn a_profile_learned_by_version_1_is_kept() {
    let directory = tempfile::tempdir().unwrap();
    let learned = "INSERT INTO habits VALUES (0, '/data/ring', ?, 1)";
    let profile = "1:4".parse().ok();
    let old = Connection::open(directory.path().join(FILE)).unwrap();
    old.execute_batch(include_str!("version-1.sql")).unwrap();
    old.execute(learned, [json(&profile).unwrap()]).unwrap();
    drop(old);
    let (store, _) = open(directory.path()).unwrap();
    let job = store.job(JobId(1)).unwrap().unwrap();
    assert!(profile.is_some());
    assert_eq!(store.learned_profile(&job).unwrap(), profile);
}

#[test]
fn a_store_from_a_later_release_is_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    Connection::open(directory.path().join(FILE))
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    let error = format!("{:#}", open(directory.path()).err().unwrap());
    assert!(error.contains("its schema is version 99"), "{error}");
}
