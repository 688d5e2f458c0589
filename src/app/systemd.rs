//! Tells systemd when the sidecar has started.

use std::{
    ffi::OsStr,
    io,
    os::unix::net::{SocketAddr, UnixDatagram},
    sync::Arc,
};

use larder_plugins::{Plugins, propagate_panic};

/// Sends `READY=1` once no plugin is pending. That includes failed plugins, since systemd would
/// otherwise kill the process that retries them.
pub(super) async fn notify_when_started(plugins: Arc<Plugins>) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return };
    plugins.until_none_is_pending().await;
    let notify = move || UnixDatagram::unbound()?.send_to_addr(b"READY=1\n", &address(&socket)?);
    if let Some(Err(error)) = propagate_panic(tokio::task::spawn_blocking(notify).await) {
        tracing::warn!(%error, "cannot tell systemd that the sidecar has started");
    }
}

/// A leading `@` stands for Linux's abstract namespace.
fn address(socket: &OsStr) -> io::Result<SocketAddr> {
    #[cfg(target_os = "linux")]
    if let Some(name) = socket.as_encoded_bytes().strip_prefix(b"@") {
        use std::os::linux::net::SocketAddrExt;
        return SocketAddr::from_abstract_name(name);
    }
    SocketAddr::from_pathname(socket)
}
