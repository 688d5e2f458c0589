//! The types of values that are spelt the same in the file, in the environment and in flags.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use ipnet::IpNet;
use larder_plugins::text::keyword;
use larder_preflight::Host;
use tracing::level_filters::LevelFilter;
use url::Url;

use super::paths::relative_to;

/// A number of bytes above zero.
#[derive(Clone, Copy)]
pub(crate) struct Size(pub(crate) u64);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Some programs write every JSON number with a decimal point.
        let text = text.trim();
        match text.strip_suffix(".0").unwrap_or(text).parse::<bytesize::ByteSize>() {
            Ok(size) if size.0 > 0 => Ok(Self(size.0)),
            _ => Err("a size is above zero, and reads like 512Mi, 1GiB or a number of bytes"),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct NonZeroDuration(pub(crate) Duration);

impl FromStr for NonZeroDuration {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        // The text is put in lower case first, since `5M` would otherwise mean five months.
        match humantime::parse_duration(&text.trim().to_ascii_lowercase()) {
            Ok(duration) if !duration.is_zero() => Ok(Self(duration.min(CENTURY))),
            _ => Err("a duration is above zero, and reads like 30s, 15m, 24h or 7d"),
        }
    }
}

/// A duration, or `never`, with which a flag can turn off an expiry that the file sets.
#[derive(Clone, Copy)]
pub(crate) struct Expiry(pub(crate) Option<Duration>);

impl FromStr for Expiry {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "never" | "null" => Ok(Self(None)),
            _ => text.parse().map(|NonZeroDuration(duration)| Self(Some(duration))),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str =
            "an address reads like 127.0.0.1:7870, [::1]:7870 or unix:/run/larder.sock";
        let (host, rest) = text.trim().split_once(':').ok_or(FORM)?;
        let at =
            |ip: Ipv4Addr| rest.parse().map(|port| Self::Tcp((ip, port).into())).map_err(|_| FORM);
        match host.to_ascii_lowercase().as_str() {
            "unix" if !rest.is_empty() => {
                Ok(Self::Unix(rest.strip_prefix("//").unwrap_or(rest).into()))
            }
            "localhost" => at(Ipv4Addr::LOCALHOST),
            "" => at(Ipv4Addr::UNSPECIFIED),
            _ => text.trim().parse().map(Self::Tcp).map_err(|_| FORM),
        }
    }
}

impl Address {
    /// Whether only this host can connect.
    pub(crate) fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().is_loopback(),
            Self::Unix(_) => true,
        }
    }

    /// Resolves the path of a Unix socket against the directory of the configuration file.
    pub(super) fn relative_to(self, base_dir: &Path) -> Self {
        match self {
            Self::Unix(path) => Self::Unix(relative_to(base_dir, &path)),
            tcp => tcp,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// An address that other machines cannot reach.
#[derive(Clone)]
pub(crate) struct LocalAddress(pub(crate) Address);

impl FromStr for LocalAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse()? {
            address if !Address::is_local(&address) => Err(
                "it must be a loopback address or unix:PATH, since whoever reaches it can use this \
                 sidecar's credentials or read its plugins' settings; use probeListen for probes and metrics",
            ),
            address => Ok(Self(address)),
        }
    }
}

/// A registry's `host[:port]`, in lower case.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RegistryHost(pub(crate) String);

impl FromStr for RegistryHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_end_matches('/');
        let url = Url::parse(&format!("https://{text}"))
            .ok()
            .filter(|_| !text.contains(['/', '@', '?', '#', '*']));
        let url = url
            .ok_or("a registry is named as host or host:port, with no scheme, path or wildcard")?;
        let host = match url.host_str().unwrap_or_default() {
            "index.docker.io" | "registry-1.docker.io" => "docker.io",
            host => host,
        };
        let port = url.port().or(text.ends_with(":443").then_some(443));
        Ok(Self(port.map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Network(pub(crate) IpNet);

impl FromStr for Network {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let single = || text.trim().parse::<std::net::IpAddr>().map(IpNet::from);
        text.trim()
            .parse()
            .or_else(|_| single())
            .map(Self)
            .map_err(|_| "a network reads like 10.0.0.0/8 or fd00::/8")
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LogLevel(pub(crate) LevelFilter);

impl FromStr for LogLevel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim()
            .parse()
            .map(Self)
            .map_err(|_| "a log level is off, error, warn, info, debug or trace")
    }
}

/// A boolean, which templates often put in quotes.
#[derive(Clone, Copy)]
pub(crate) struct Boolean(pub(crate) bool);

impl FromStr for Boolean {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(Self(true)),
            "false" | "no" | "off" | "0" => Ok(Self(false)),
            _ => Err("a switch is true or false"),
        }
    }
}

/// The name of a Kubernetes object.
pub(crate) struct ObjectName(pub(crate) String);

impl FromStr for ObjectName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim();
        larder_controller::resource::is_object_name(name)
            .then(|| Self(name.to_owned()))
            .ok_or("a Kubernetes name is lower-case letters, digits, `-` and `.`")
    }
}

/// The value of `host`, which is `None` for `host: none`.
#[derive(Clone, Copy)]
pub(super) struct HostSetting(pub(super) Option<Host>);

impl FromStr for HostSetting {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match keyword(text).as_str() {
            "envoy" => Ok(Self(Some(Host::Envoy))),
            "proxywasm" => Ok(Self(Some(Host::ProxyWasm))),
            "none" => Ok(Self(None)),
            _ => Err("host says what a module must fit: envoy, proxy-wasm or none"),
        }
    }
}

/// A trial's memory limit. It must be at least a megabyte, since a forgotten unit would keep every
/// trial from running.
#[derive(Clone, Copy)]
pub(super) struct TrialMemory(pub(super) u64);

impl FromStr for TrialMemory {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse()? {
            Size(bytes @ 1_000_000..) => Ok(Self(bytes)),
            _ => Err("a trial needs megabytes, which read like 512Mi"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes) in [
            ("512Mi", 512 << 20),
            ("1GiB", 1 << 30),
            (" 1 gib ", 1 << 30),
            ("1.5Ki", 1536),
            ("2MB", 2_000_000),
            ("4096", 4096),
            ("4096.0", 4096),
        ] {
            assert_eq!(text.parse::<Size>().unwrap().0, bytes, "{text}");
        }
        for text in ["", "0", "-1", "1,5Gi", "lots", "1GiB extra"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for (text, seconds) in
            [("30s", 30), ("24H", 86_400), ("5M", 300), ("1h30m", 5400), (" 7d ", 604_800)]
        {
            assert_eq!(text.parse::<NonZeroDuration>().unwrap().0.as_secs(), seconds, "{text}");
        }
        for text in ["", "30", "0s", "-1s", "soon"] {
            assert!(text.parse::<NonZeroDuration>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_socket_path_is_resolved_like_any_other_path() {
        let resolved = |text: &str| text.parse::<Address>().unwrap().relative_to(Path::new("/etc"));
        assert_eq!(resolved("unix:a.sock"), Address::Unix("/etc/a.sock".into()));
        assert_eq!(resolved("unix:~/a"), Address::Unix(dirs::home_dir().unwrap().join("a")));
    }

    #[test]
    fn only_local_addresses_serve_the_api() {
        for (text, shown) in [
            ("LOCALHOST:1", "127.0.0.1:1"),
            ("[::1]:2", "[::1]:2"),
            ("unix:///a", "unix:/a"),
            ("unix:a", "unix:a"),
        ] {
            assert_eq!(text.parse::<LocalAddress>().unwrap().0.to_string(), shown);
        }
        for text in ["0.0.0.0:1", ":1", "[::]:1", "192.0.2.1:1", "7870", "unix:", "example.com:1"] {
            assert!(text.parse::<LocalAddress>().is_err(), "{text}");
        }
    }
}
