//! One nginx worker, as a baseline to compare with.

use std::{fs, path::Path, process::Command};

use larder_testkit::{client, eventually, process::Process, real::free_port};

/// Starts nginx, which serves the file `body` at `/read` with plain reads and at `/sendfile` with
/// sendfile. The folder `files` is below those two paths. Returns its address and its process.
pub(crate) fn start(dir: &Path) -> (String, Process) {
    let (address, body) = (format!("127.0.0.1:{}", free_port()), dir.join("body"));
    let files = dir.join("files/");
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path .;"));
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; worker_rlimit_nofile 8192; events {{ worker_connections 4096; }}
        http {{
            access_log off; keepalive_requests 100000000; {}
            server {{
                listen {address} backlog=4096;
                location = / {{ return 204; }}
                location /read/ {{ alias {files:?}; }}
                location /sendfile/ {{ alias {files:?}; sendfile on; tcp_nopush on; }}
                location = /read {{ alias {body:?}; }}
                location = /sendfile {{ alias {body:?}; sendfile on; tcp_nopush on; }}
            }}
        }}",
        temporary.concat()
    );
    fs::write(dir.join("nginx.conf"), config).unwrap();
    let arguments = ["-e", "stderr", "-c", "nginx.conf", "-p"];
    let process = Process::spawn(Command::new("nginx").args(arguments).arg(dir));
    eventually("nginx", || client::send(&address, "GET", "/", &[]).ok());
    (address, process)
}
