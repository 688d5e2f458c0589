//! Host functions for Envoy's attributes. All values are simulated, except for the root id, the
//! VM's id and those that the plugin or a test has set.

use super::call::{CallError, CallResult, HostCall, encode};
use crate::trial::{
    message::value_of,
    state::{Stream, VmState},
};

/// How the trial's log names the simulated answer to a plugin whose root id is not known.
pub(crate) const UNKNOWN_ROOT_ID: &str = "an empty root id";

pub(super) fn get(call: &mut HostCall<'_>) -> CallResult {
    let bytes = call.arg_bytes(0)?;
    let path = bytes.strip_suffix(&[0]).unwrap_or(&bytes);
    let state = call.state();
    let set_by_plugin =
        state.current_stream().and_then(|stream| stream.properties.get(path)).cloned();
    let plugin = &state.host.plugin;
    let configured = match path {
        b"plugin_root_id" => plugin.root_id.clone(),
        b"plugin_vm_id" => plugin.vm_id.clone(),
        _ => None,
    };
    state.has_read_root_id |= path == b"plugin_root_id";
    let value = match set_by_plugin.or(configured.map(Vec::from)) {
        Some(value) => value,
        None if path == b"plugin_root_id" => {
            call.note_simulated_answer(UNKNOWN_ROOT_ID, b"");
            Vec::new()
        }
        None => {
            call.note_simulated_answer("the property", path);
            let path = String::from_utf8_lossy(path).replace('\0', ".");
            simulated_value(call.state(), &path).ok_or(CallError::NOT_FOUND)?
        }
    };
    call.return_bytes(2, &value)
}

pub(super) fn set(call: &mut HostCall<'_>) -> CallResult {
    let (path, value) = (call.arg_bytes(0)?, call.arg_bytes(2)?);
    call.state().current_stream().ok_or(CallError::NOT_FOUND)?.properties.insert(path, value);
    Ok(())
}

fn simulated_value(state: &mut VmState, path: &str) -> Option<Vec<u8>> {
    if let Some(given) = state.host.properties.get(path) {
        return given.clone();
    }
    let now = state.host.clock.now();
    match path {
        "plugin_name" | "xds.node.id" | "xds.node.cluster" => Some("trial".into()),
        "plugin_vm_id" | "xds.node" | "xds.node.metadata" => Some(Vec::new()),
        "request.time" => state.current_stream().map(|_| number(now)),
        _ => state.current_stream().and_then(|stream| traffic_attribute(stream, path)),
    }
}

fn traffic_attribute(stream: &Stream, path: &str) -> Option<Vec<u8>> {
    let header = |map, name: &str| Some(value_of(stream.readable(map)?, name.as_bytes())?.to_vec());
    let path_part = |index| {
        let target = header(0, ":path")?;
        Some(target.splitn(2, |byte| *byte == b'?').nth(index).unwrap_or_default().to_vec())
    };
    let numeric = |map, name| str::from_utf8(&header(map, name)?).ok()?.parse().ok();
    Some(match path {
        "request.path" => header(0, ":path")?,
        "request.url_path" => path_part(0)?,
        "request.host" => header(0, ":authority")?,
        "request.scheme" => header(0, ":scheme")?,
        "request.method" => header(0, ":method")?,
        "request.id" => header(0, "x-request-id")?,
        "request.useragent" => header(0, "user-agent")?,
        "request.query" => path_part(1)?,
        "request.referer" => header(0, "referer")?,
        "request.headers" => encode(stream.readable(0)?),
        "response.headers" => encode(stream.readable(2)?),
        "request.protocol" => "HTTP/1.1".into(),
        "request.size" | "request.total_size" => number(numeric(0, "content-length").unwrap_or(0)),
        "response.size" | "response.total_size" => {
            number(numeric(2, "content-length").unwrap_or(0))
        }
        "request.duration" => stream.is_logging.then(|| number(1_000_000))?,
        "response.code" => {
            stream.maps[2].as_ref().map(|_| number(numeric(2, ":status").unwrap_or(200)))?
        }
        "response.code_details" => stream.maps[2].as_ref().map(|_| "via_upstream".into())?,
        "response.flags" | "xds.listener_direction" => number(0),
        "source.address" => "192.0.2.1:50000".into(),
        "source.port" => number(50_000),
        "destination.address" | "upstream.address" => "192.0.2.2:8080".into(),
        "destination.port" | "upstream.port" => number(8080),
        "connection.id" | "connection_id" => number(1),
        "connection.mtls" => vec![0],
        "xds.cluster_name" | "xds.route_name" | "xds.virtual_host_name" => "trial".into(),
        "connection.requested_server_name" | "metadata" | "xds.route_metadata" => Vec::new(),
        _ => match path.split_once(".headers.")? {
            ("request", name) => header(0, name)?,
            ("response", name) => header(2, name)?,
            _ => return None,
        },
    })
}

fn number(value: u64) -> Vec<u8> {
    value.to_le_bytes().into()
}
