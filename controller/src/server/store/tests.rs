use lockstep_model::{
    Act, BindTo, JobMapping, JobState, Level, MapBy, MapPolicy, MapRules, OsText, RankLaunch,
    Submission, TrafficSource, User,
};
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

/// The script of a waiting job of version 1 whose command was this line, after the upgrade.
fn upgraded_script(line: &str) -> Script {
    let directory = tempfile::tempdir().unwrap();
    let old = Connection::open(directory.path().join(FILE)).unwrap();
    old.execute_batch(include_str!("version-1.sql")).unwrap();
    let update =
        "UPDATE scripts SET script = json_set(script, '$.command', json(?), '$.lockstep', ?)";
    old.execute(update, [&json(&Vec::from_iter(line.split(' '))).unwrap(), "/old/lockstep"])
        .unwrap();
    drop(old);
    let script = open(directory.path()).unwrap().0.script(JobId(3)).unwrap();
    assert!(script.predates_upgrade);
    script
}

fn words(line: &str) -> Vec<OsText> {
    line.split(' ').map(OsText::from).collect()
}

#[test]
fn a_job_that_version_1_left_waiting_keeps_its_mapping() {
    let script = upgraded_script(
        "/old/lockstep launch --mpirun /opt/a=b/mpirun --ranks=5 --slots=9 \
         --map-by=ppr:2:socket:PE=3:OVERSUBSCRIBE --bind-to=numa --traffic-job=7 --traffic /r.json \
         -- a -- --ranks=1 : -n 2 b",
    );
    let map_by = MapBy {
        policy: MapPolicy::Per(2.try_into().unwrap(), Level::Socket),
        cores_per_rank: Some(3.try_into().unwrap()),
        oversubscribe: true,
        no_local: false,
    };
    let mapping = JobMapping {
        first_program_ranks: 5,
        slots: Some(9),
        rules: MapRules { map_by, bind_to: Some(BindTo::Each(Level::Numa)) },
        traffic: Some(TrafficSource { report: "/r.json".into(), job: Some(7) }),
    };
    let launch = RankLaunch { mpirun: Some("/opt/a=b/mpirun".into()), mapping: Some(mapping) };
    assert_eq!((script.launch, script.command), (Some(launch), words("a -- --ranks=1 : -n 2 b")));
}

#[test]
fn a_job_of_version_1_has_ranks_only_if_it_had_them_before() {
    let script = upgraded_script("/old/lockstep launch -- ./ring 20");
    assert_eq!((script.launch, script.command), (Some(RankLaunch::default()), words("./ring 20")));
    for line in ["/old/lockstep farm -- a", "./rocket launch -- a"] {
        let script = upgraded_script(line);
        assert_eq!((script.launch, script.command), (None, words(line)));
    }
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
