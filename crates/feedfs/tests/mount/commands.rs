use std::fs;

use crate::harness::{Machine, check, eventually, fails, names, simulated, status, succeeds};

#[test]
fn the_demo_runs_and_cleans_up() {
    let (_sim, machine) = simulated(&[]);
    let output = succeeds(machine.feedfs("demo --files 200").env("TMPDIR", machine.path("")));
    assert!(output.contains("simulated") && output.matches(" s").count() >= 9, "{output}");
    assert!(names(&machine.path("")).is_empty());
}

#[test]
fn warm_takes_rules_in_the_order_given() {
    let (sim, machine) = simulated(&["d/{2}/{20}.jpg=1KB", "d/{2}/{20}.txt=1KB", "d/big.bin=9MB"]);
    let _daemon = machine.daemon("s3://sim DIR --cache-size 5MB");
    let output = succeeds(&mut machine.feedfs("warm DIR/d --exclude * --include *.jpg --exclude 1/*"));
    assert!(output.starts_with("20 of 20 files"), "{output}");
    // The bucket may still be counting the second copies of slow requests.
    let gets = || status(&machine)["requests"]["gets"].as_u64().unwrap();
    let before = gets();
    check(&sim, &machine, "d/0/19.jpg");
    assert_eq!(gets(), before);
    fails(&mut machine.feedfs("warm DIR"), "no room for the other 9.0 MB");
    fails(&mut machine.feedfs("warm ."), "not in a feedfs mount");
    fails(&mut machine.feedfs("warm DIR/absent"), "cannot open");
}

#[test]
fn an_order_file_is_read_as_people_save_it() {
    let (sim, machine) = simulated(&["d/{5}=1KB", "top=1KB"]);
    let _daemon = machine.daemon("s3://sim DIR");
    let list = format!("\u{feff}d/3 \r\n\r\n./d/1\r{}\r\ntop", machine.path("d/0").display());
    fs::write(machine.home.path().join("order"), list).unwrap();
    assert!(succeeds(&mut machine.feedfs("warm DIR --order order")).contains("fetch 4 files"));
    let mut fetched = 0;
    eventually("they are fetched", || {
        fetched += sim.take_counters().bytes;
        fetched >= 4000
    });
    fs::write(machine.home.path().join("order"), "d/2\nd/absent\n").unwrap();
    let piped = fs::File::open(machine.home.path().join("order")).unwrap();
    fails(machine.feedfs("warm DIR --order -").stdin(piped), "\"d/absent\": no such file");
}

#[test]
fn a_config_file_sets_what_the_flags_do_not() {
    let (sim, machine) = simulated(&["f=1KB"]);
    let config = machine.home.path().join("conf/feedfs.yaml");
    fs::create_dir(config.parent().unwrap()).unwrap();
    fs::write(&config, "\u{feff}# mine\r\ncache-dir: here\r\nttl: \"0\"\r\ncache-size: 0\r\nprefetch: off\r\n")
        .unwrap();
    let _daemon = machine.daemon("s3://sim DIR --config-file conf/feedfs.yaml --cache-size 1G");
    (0..3).for_each(|_| check(&sim, &machine, "f"));
    assert!(sim.take_counters().heads >= 3);
    assert!(names(&config.with_file_name("here")).iter().any(|name| name.starts_with("feedfs-v1")));

    for (text, expected) in [("ttl: 5\ncache-sise: 1G\n", "line 2"), ("ttl: soon\n", "not a number of seconds")] {
        fs::write(&config, text).unwrap();
        fails(&mut machine.feedfs("mount s3://sim DIR --config-file conf/feedfs.yaml"), expected);
    }
}

#[test]
fn warm_finishes_beside_readers_and_another_mount_with_little_memory() {
    let (sim, one) = simulated(&["{6}.npz=30MB", "{300}.jpg=100KB"]);
    let other = Machine::new(sim.endpoint());
    let cache = tempfile::tempdir().unwrap();
    let command = format!("s3://sim DIR --transfer-memory 32MiB --cache-dir {}", cache.path().display());
    let _daemons = [one.daemon(&command), other.daemon(&command)];
    std::thread::scope(|scope| {
        for machine in [&one, &other] {
            scope.spawn(|| machine.run("bash", "ls | xargs -P4 -n1 cat > /dev/null"));
            scope.spawn(|| assert!(succeeds(&mut machine.feedfs("warm DIR")).contains("306 of 306 files")));
        }
    });
}
