//! Measures the latency of a cache hit while the sidecar is idle, busy, or has misbehaving clients.
//! An idle nginx gets requests in turn, which shows the latency that the machine itself adds.

use std::{
    fs,
    io::Write,
    net::TcpStream,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use larder_testkit::{
    client::{self, Connection},
    process::{Sidecar, open_files, run as output},
    real::Protection,
    sha256,
};

use crate::{
    megabytes, module, percentile, scratch_dir,
    support::{
        nginx,
        registry::{BenchRegistry, Packaging},
        scale,
    },
};

const ROUNDS: usize = 5;
const PHASE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Row {
    ours: Vec<f64>,
    nginx: Vec<f64>,
    files: usize,
    memory: f64,
}

pub(crate) fn run() {
    let (registry, dir, plugin) =
        (BenchRegistry::new(Protection::None), scratch_dir(), module("EXAMPLE_PLUGIN"));
    let medium = scale::to_size(&plugin, 3_600_000);
    let [small, streamed, large] = [&plugin, &medium, &scale::to_size(&plugin, 140_000_000)]
        .map(|module| registry.push(Packaging::Raw, module));
    let (file, config) = (dir.path().join("tried.wasm"), dir.path().join("larder.yaml"));
    fs::write(&file, &medium).unwrap();
    let registries = fs::read_to_string(registry.server.file("larder.yaml")).unwrap();
    let plugins = format!("plugins: [{{name: tried, url: 'file://{}'}}]", file.display());
    fs::write(&config, format!("{registries}\nenvoy: {{dir: envoy}}\n{plugins}")).unwrap();
    let sidecar = registry.serve(&dir, &["--config", config.to_str().unwrap()]);
    let href = [&small, &streamed].map(|url| sidecar.lookup(url, &[]))[1]["href"].clone();
    let mut releases = 0..;
    let mut try_a_release = || {
        let release = scale::numbered(&medium, releases.next().unwrap());
        fs::write(&file, &release).unwrap();
        let status = client::send(&sidecar.address, "POST", "/v1/plugins/tried/refresh", &[]);
        assert_eq!(status.unwrap().json()["sha256"], sha256(release));
    };
    try_a_release();

    let hit = format!("/v1/lookup?url={small}");
    fs::write(dir.path().join("body"), sidecar.get(&hit).body).unwrap();
    let (nginx, _process) = nginx::start(dir.path());
    let mut rows: [Row; 4] = Default::default();
    for _ in 0..ROUNDS {
        let mut measure = |row: usize, load: &mut dyn FnMut()| {
            let [ours, theirs] = hits_during([(&sidecar.address, &hit), (&nginx, "/read")], load);
            let (row, process) = (&mut rows[row], sidecar.process.id());
            row.ours.extend(ours);
            row.nginx.extend(theirs);
            row.files = row.files.max(open_files(process));
            row.memory = row.memory.max(megabytes(process, "VmRSS").unwrap());
        };
        measure(0, &mut || thread::sleep(PHASE));
        measure(1, &mut || {
            thread::scope(|scope| {
                let pull = scope.spawn(|| sidecar.lookup(&large, &[]));
                while !pull.is_finished() {
                    try_a_release();
                }
                assert_eq!(pull.join().unwrap()["outcome"], "pulled");
            });
        });
        output(registry.larder(&dir).args(["remove", &large]));
        let stalled = open_stalled_connections(&sidecar, href.as_str().unwrap());
        measure(2, &mut || thread::sleep(PHASE));
        drop(stalled);
        measure(3, &mut || flood(&sidecar, &registry.server.host));
    }

    println!(
        "| Meanwhile | Hits | Median | 99th percentile | To idle | nginx's | Open files | Memory |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let idle = percentile(&mut rows[0].ours, 99);
    let names = [
        "nothing",
        "a pull of 140 MB, and trials",
        "800 clients that are idle or do not read",
        "16 clients that ask for new URLs",
    ];
    for (name, Row { mut ours, mut nginx, files, memory }) in names.iter().zip(rows) {
        let [median, tail] = [50, 99].map(|percent| percentile(&mut ours, percent));
        let (count, ratio, theirs) = (ours.len(), tail / idle, percentile(&mut nginx, 99));
        println!(
            "| {name} | {count} | {median:.0} µs | {tail:.0} µs | {ratio:.1} | {theirs:.0} µs \
             | {files} | {memory:.0} MB |"
        );
    }
    println!("\nPeak memory: {:.1} MB", megabytes(sidecar.process.id(), "VmHWM").unwrap());
}

/// Sends hits to both servers while `load` runs, a millisecond apart on one new connection each.
/// Returns the microseconds that each hit took.
fn hits_during(servers: [(&str, &str); 2], load: &mut dyn FnMut()) -> [Vec<f64>; 2] {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let hits = scope.spawn(|| {
            let mut servers = servers.map(|(at, target)| (Connection::open(at), target, vec![]));
            while !is_over.load(Ordering::Relaxed) {
                for (connection, target, times) in &mut servers {
                    let started = Instant::now();
                    assert_eq!(connection.get(target).status, 200);
                    times.push(started.elapsed().as_secs_f64() * 1e6);
                    thread::sleep(Duration::from_millis(1));
                }
            }
            servers.map(|(_, _, times)| times)
        });
        let loaded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(load));
        is_over.store(true, Ordering::Relaxed);
        loaded.and(hits.join()).unwrap()
    })
}

/// Opens connections that in turn send nothing, stop in the middle of a request, or leave their
/// downloads unread.
fn open_stalled_connections(sidecar: &Sidecar, href: &str) -> Vec<TcpStream> {
    let downloads = format!("GET {href} HTTP/1.1\r\nhost: localhost\r\n\r\n").repeat(4);
    let stalled = ["", "GET /v1/look", &downloads].into_iter().cycle().take(800).map(|request| {
        let mut stream = TcpStream::connect(&sidecar.address).unwrap();
        let _ = stream.write_all(request.as_bytes());
        stream
    });
    let stalled = stalled.collect();
    // Until the socket buffers are full, clients that do not read cause as much work as any other.
    thread::sleep(PHASE);
    stalled
}

fn flood(sidecar: &Sidecar, registry: &str) {
    let started = Instant::now();
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                let mut connection = Connection::open(&sidecar.address);
                while started.elapsed() < PHASE {
                    let target = format!("/v1/lookup?url={registry}/no:{}", fastrand::u64(..));
                    assert_eq!(connection.get(&target).status, 404);
                }
            });
        }
    });
}
