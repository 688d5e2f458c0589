//! Stands in for a kubelet. Each container runs under bubblewrap, with the arguments, variables,
//! user and mounts of its spec. Pods share loopback, so their ports are swapped for free ones.

use std::{
    collections::HashMap,
    env, fs,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
};

use serde_json::{Value, json};

use super::{
    Node, free_port,
    node::{TEAM, below},
};
use crate::{
    client, eventually, items,
    process::{Process, run, signal},
    server::Response,
};

pub struct Pod<'a> {
    node: &'a Node,
    /// As the API server has admitted it.
    pub spec: Value,
    dir: PathBuf,
    ports: HashMap<String, String>,
    volumes: HashMap<String, PathBuf>,
    running: HashMap<String, Process>,
}

impl<'a> Pod<'a> {
    /// Makes a pod of a Deployment or a DaemonSet, as its controller would. The error is the
    /// API server's refusal.
    pub fn create(node: &'a Node, workload: &Value) -> Result<Self, String> {
        let mut pod = workload["spec"]["template"].clone();
        pod["metadata"]["generateName"] = json!("pod-");
        let reply = node.api.send("POST", &format!("{TEAM}/pods"), &pod);
        if reply.status != 201 {
            return Err(reply.text());
        }
        let admitted = reply.json();
        let mut pod = Self {
            node,
            spec: admitted["spec"].clone(),
            dir: node.dir.path().join(text(&admitted["metadata"]["name"])),
            ports: PORTS.iter().map(|port| (port.to_string(), free_port().to_string())).collect(),
            volumes: HashMap::new(),
            running: HashMap::new(),
        };
        pod.sync_volumes();
        Ok(pod)
    }

    pub fn sync_volumes(&mut self) {
        for volume in items(&self.spec["volumes"]) {
            let name = text(&volume["name"]);
            let dir = self.dir.join("volumes").join(name);
            let dir = self.node.volume(volume, &self.spec, dir, |text| self.map_ports(text));
            self.volumes.insert(name.into(), dir);
        }
    }

    /// Starts every container that does not run yet in kubelet's order, and waits until all are ready.
    #[track_caller]
    pub fn start(&mut self) {
        for container in self.containers().cloned().collect::<Vec<_>>() {
            let name = text(&container["name"]);
            if !self.running.contains_key(name) {
                self.launch(name);
            }
            if items(&self.spec["initContainers"]).contains(&container)
                && container["restartPolicy"] != "Always"
            {
                assert!(self.process(name).wait().success(), "{}", self.process(name).log());
            }
            for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
                if container.get(probe).is_some() {
                    eventually(&format!("{name} passes its {probe}"), || {
                        assert!(!self.process(name).has_ended(), "{}", self.process(name).log());
                        (self.probe(name, probe) == Some(200)).then_some(())
                    });
                }
            }
        }
    }

    pub fn launch(&mut self, name: &str) {
        let arguments: Vec<_> = items(&self.container(name)["args"]).iter().map(text).collect();
        let process = Process::spawn(&mut self.sandbox(name, name, &arguments));
        self.running.insert(name.into(), process);
    }

    /// Runs the container's program once more, as `kubectl exec` would.
    pub fn exec(&self, name: &str, arguments: &[&str]) -> Command {
        self.sandbox(name, "exec", arguments)
    }

    /// Runs the container's preStop hook, which must be its own program.
    #[track_caller]
    pub fn pre_stop(&self, name: &str) {
        let command = items(&self.container(name)["lifecycle"]["preStop"]["exec"]["command"]);
        assert_eq!(command[0], name);
        run(&mut self.exec(name, &command[1..].iter().map(text).collect::<Vec<_>>()));
    }

    #[track_caller]
    pub fn stop(&mut self, name: &str, how: &str) -> ExitStatus {
        let info: Value = serde_json::from_slice(&fs::read(self.dir.join(name)).unwrap()).unwrap();
        signal(info["child-pid"].as_u64().unwrap() as u32, how);
        self.running.remove(name).unwrap().wait()
    }

    /// Reads a file from one of the container's volumes.
    #[track_caller]
    pub fn read(&self, name: &str, path: &str) -> String {
        let file = items(&self.container(name)["volumeMounts"]).iter().find_map(|mount| {
            let inner = Path::new(path).strip_prefix(text(&mount["mountPath"])).ok()?;
            Some(self.volumes[text(&mount["name"])].join(inner))
        });
        fs::read_to_string(file.unwrap()).unwrap()
    }

    pub fn process(&mut self, name: &str) -> &mut Process {
        self.running.get_mut(name).unwrap()
    }

    /// `None` if nothing answers.
    pub fn probe(&self, name: &str, kind: &str) -> Option<u16> {
        let probe = &self.container(name)[kind]["httpGet"];
        let reply = client::send(&self.address(&probe["port"]), "GET", text(&probe["path"]), &[]);
        reply.ok().map(|reply| reply.status)
    }

    /// `port` is a container's port, by name or number.
    #[track_caller]
    pub fn get(&self, port: impl Into<Value>, target: &str) -> Response {
        let address = self.address(&port.into());
        eventually(&address, || client::send(&address, "GET", target, &[]).ok())
    }

    #[track_caller]
    pub fn container(&self, name: &str) -> &Value {
        self.containers().find(|container| container["name"] == name).unwrap()
    }

    fn containers(&self) -> impl Iterator<Item = &Value> {
        items(&self.spec["initContainers"]).iter().chain(items(&self.spec["containers"]))
    }

    #[track_caller]
    pub fn address(&self, port: &Value) -> String {
        let mut declared = self.containers().flat_map(|container| items(&container["ports"]));
        let declared = declared.find(|it| it["name"] == *port || it["containerPort"] == *port);
        self.map_ports(&format!("127.0.0.1:{}", declared.unwrap()["containerPort"]))
    }

    /// Replaces the pod's ports in `text` with the free ones that it really uses.
    fn map_ports(&self, text: &str) -> String {
        let is_gap =
            |character: char| !character.is_ascii_alphanumeric() && !"+/".contains(character);
        let pieces = text.split_inclusive(is_gap).map(|piece| {
            let word = piece.trim_end_matches(is_gap);
            self.ports.get(word).map_or(piece.into(), |port| piece.replace(word, port))
        });
        pieces.collect::<String>().replace("0.0.0.0", "127.0.0.1")
    }

    /// The command that runs a container. bubblewrap writes its process id to the file `pid_file`.
    fn sandbox(&self, name: &str, pid_file: &str, arguments: &[&str]) -> Command {
        let container = self.container(name);
        let security = |key: &str| {
            container["securityContext"].get(key).unwrap_or(&self.spec["securityContext"][key])
        };
        let mut mounts: Vec<_> = (items(&container["volumeMounts"]).iter())
            .map(|mount| {
                let source = self.volumes[text(&mount["name"])].clone();
                (source, text(&mount["mountPath"]), mount["readOnly"] == true)
            })
            .collect();
        let (root, program) = if text(&container["image"]).contains("larder") {
            (self.node.in_image("/"), "/usr/local/bin/larder")
        } else {
            let path = env::var_os("PATH").unwrap();
            let envoy =
                env::split_paths(&path).find_map(|dir| dir.join("envoy").canonicalize().ok());
            mounts.push((envoy.unwrap().parent().unwrap().into(), "/bin", true));
            let libraries = ["/lib", "/lib64"].map(|dir| (PathBuf::from(dir), dir, true));
            mounts.extend(libraries.into_iter().filter(|(dir, ..)| dir.exists()));
            (self.dir.join("proxy-image"), "/bin/envoy")
        };

        let mut command = Command::new("sh");
        command.args(["-c", r#"exec bwrap --info-fd 3 "$@" 3>"$0""#]).arg(self.dir.join(pid_file));
        command.args(["--unshare-user", "--unshare-pid", "--as-pid-1", "--die-with-parent"]);
        command.args([
            "--clearenv",
            "--cap-drop",
            "ALL",
            "--uid",
            &security("runAsUser").to_string(),
        ]);
        let is_read_only = *security("readOnlyRootFilesystem") == true;
        for (source, target, is_read_only) in
            [(root.clone(), "/", is_read_only)].into_iter().chain(mounts)
        {
            fs::create_dir_all(below(&root, target)).unwrap();
            command.arg(if is_read_only { "--ro-bind" } else { "--bind" }).arg(source).arg(target);
        }
        for (flag, dir) in [("--proc", "/proc"), ("--dev", "/dev")] {
            fs::create_dir_all(below(&root, dir)).unwrap();
            command.args([flag, dir]);
        }
        command.args(["--setenv", "KUBERNETES_SERVICE_HOST", "127.0.0.1"]);
        command.args(["--setenv", "KUBERNETES_SERVICE_PORT", &self.node.api.port.to_string()]);
        for variable in items(&container["env"]) {
            let value = self.map_ports(text(&variable["value"]));
            command.args(["--setenv", text(&variable["name"]), &value]);
        }
        command.arg(program).args(arguments.iter().map(|it| self.map_ports(it)));
        command
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        for (name, process) in self.running.iter().filter(|_| std::thread::panicking()) {
            eprintln!("The log of {name}:\n{}", process.log());
        }
    }
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

const PORTS: [u16; 8] = [7843, 7870, 7871, 7872, 7880, 9901, 10000, 10001];
