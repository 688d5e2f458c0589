//! Lets a command find the sidecar that uses a configuration file, even if the file is now broken.
//!
//! The sidecar sends its API address on an abstract Unix socket that is named after the file. Such
//! a socket needs no writable directory, and goes away with its process. Only Linux has them.

use std::{
    fs,
    io::{self, Read, Write},
    os::unix::{
        fs::MetadataExt,
        net::{SocketAddr, UnixListener, UnixStream},
    },
    path::Path,
    thread,
    time::Duration,
};

use larder_cache::Digest;

use super::values::{Address, LocalAddress};

/// Sends the API address to each client that connects, until it is dropped.
pub(super) struct Announcement(UnixListener);

impl Announcement {
    pub(super) fn start(file: &Path, address: &Address) -> io::Result<Self> {
        let answer = match address {
            Address::Unix(path) => Address::Unix(std::path::absolute(path)?).to_string(),
            tcp => tcp.to_string(),
        };
        let listener = UnixListener::bind_addr(&socket_for(file)?)?;
        let accepting = listener.try_clone()?;
        thread::Builder::new().name("discovery".into()).spawn(move || {
            for stream in accepting.incoming() {
                match stream {
                    Ok(mut stream) => drop(stream.write_all(answer.as_bytes())),
                    // The socket was shut down.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => break,
                    // The process may be out of file descriptors for now.
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        })?;
        Ok(Self(listener))
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

/// Returns the API address of the sidecar that uses `file`, if there is one. This blocks.
pub(super) fn find(file: &Path) -> Option<Address> {
    let stream = UnixStream::connect_addr(&socket_for(file).ok()?).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    let LocalAddress(address) = io::read_to_string(stream.take(4096)).ok()?.parse().ok()?;
    Some(address)
}

/// Editors and kubelet replace the file, and containers have different files at one path. So a file
/// is identified by its directory's inode and its own name.
fn socket_for(file: &Path) -> io::Result<SocketAddr> {
    let dir = fs::metadata(std::path::absolute(file)?.with_file_name(""))?;
    let identity =
        format!("{} {} {}", dir.dev(), dir.ino(), file.file_name().unwrap_or_default().display());
    abstract_socket(&format!("larder/{}", Digest::of(identity).hex()))
}

#[cfg(target_os = "linux")]
fn abstract_socket(name: &str) -> io::Result<SocketAddr> {
    <SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(name)
}

#[cfg(not(target_os = "linux"))]
fn abstract_socket(_: &str) -> io::Result<SocketAddr> {
    Err(io::ErrorKind::Unsupported.into())
}
