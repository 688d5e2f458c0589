//! Accepts connections on TCP or a Unix socket, and drains them at the end.

mod certificate;
mod connection_limiter;
mod connections;

use std::{
    fs, io,
    net::TcpListener,
    os::unix::{
        fs::FileTypeExt,
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use anyhow::Context;
use axum::Router;
use larder_plugins::{Supervisor, propagate_panic};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::oneshot,
    task::JoinHandle,
};

use self::connections::accept_all;
pub(super) use self::connections::{MAX_JOINED_LOOKUPS, MAX_REFRESHES};
pub(crate) use self::{certificate::Certificate, connections::Protocol};
use crate::config::Address;

pub(crate) struct Listener {
    address: Address,
    socket: Socket,
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

impl Listener {
    pub(crate) fn bind(requested: &Address) -> anyhow::Result<Self> {
        let bind = || match requested {
            Address::Tcp(address) => {
                let socket = TcpListener::bind(address)?;
                rustix::net::listen(&socket, BACKLOG)?;
                rustix::net::sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER)?;
                socket.set_nonblocking(true)?;
                io::Result::Ok(Self {
                    address: Address::Tcp(socket.local_addr()?),
                    socket: Socket::Tcp(socket),
                })
            }
            Address::Unix(path) => {
                remove_stale_socket(path)?;
                path.parent().map(fs::create_dir_all).transpose()?;
                let socket = UnixListener::bind(path)?;
                socket.set_nonblocking(true)?;
                Ok(Self {
                    address: requested.clone(),
                    socket: Socket::Unix(socket, SocketFile(path.clone())),
                })
            }
        };
        bind().with_context(|| format!("cannot listen on {requested}"))
    }

    /// Returns the bound address. If port 0 was requested, this has the port that the system chose.
    pub(crate) fn address(&self) -> Address {
        self.address.clone()
    }

    /// Starts the task that accepts connections, and hands their requests to `router`.
    pub(crate) fn serve(
        self,
        router: Router,
        protocol: Protocol,
        supervisor: &Supervisor,
    ) -> io::Result<Server> {
        let (stop, stopped) = oneshot::channel();
        let job = format!("accepts connections on {}", self.address);
        let task = match self.socket {
            Socket::Tcp(socket) => {
                let socket = tokio::net::TcpListener::from_std(socket)?;
                supervisor.spawn(job, accept_all(socket, router, protocol, stopped))
            }
            Socket::Unix(socket, file) => {
                let socket = tokio::net::UnixListener::from_std(socket)?;
                supervisor.spawn(job, accept_all((socket, file), router, protocol, stopped))
            }
        };
        Ok(Server { stop, task })
    }
}

/// A running listener. It stops accepting connections when dropped.
pub(crate) struct Server {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Server {
    /// Stops accepting, and waits for the answers that are under way.
    pub(crate) async fn drain(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}

/// A TCP listener or a Unix socket listener.
trait Accept: Send + Sync + 'static {
    type Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static;

    fn accept(&self) -> impl Future<Output = io::Result<Self::Stream>> + Send;

    /// Binds the socket again if someone has deleted its file.
    fn restore(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

impl Accept for tokio::net::TcpListener {
    type Stream = tokio::net::TcpStream;

    async fn accept(&self) -> io::Result<Self::Stream> {
        let (stream, _) = self.accept().await?;
        stream.set_nodelay(true).map(|()| stream)
    }
}

impl Accept for (tokio::net::UnixListener, SocketFile) {
    type Stream = tokio::net::UnixStream;

    async fn accept(&self) -> io::Result<Self::Stream> {
        Ok(self.0.accept().await?.0)
    }

    async fn restore(&mut self) {
        let path = self.1.0.clone();
        // A missing directory is not created here, since only its owner knows its permissions.
        let bind = move || (!path.try_exists().ok()?).then(|| UnixListener::bind(&path).ok())?;
        if let Some(Some(socket)) = propagate_panic(tokio::task::spawn_blocking(bind).await)
            && let Ok(socket) = socket
                .set_nonblocking(true)
                .and_then(|()| tokio::net::UnixListener::from_std(socket))
        {
            tracing::warn!(
                path = &*self.1.0.to_string_lossy(),
                "a socket was deleted, and is restored"
            );
            self.0 = socket;
        }
    }
}

/// Removes the socket's file when dropped.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Removes a socket that a killed process left behind. A socket that is in use stays, as does any
/// other kind of file.
fn remove_stale_socket(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    Ok(())
}

const BACKLOG: i32 = 4096;
/// Linux would let the send buffer grow to 4 MiB for each client that does not read.
const SEND_BUFFER: usize = 192 << 10;
