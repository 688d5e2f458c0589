package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/url"
	"regexp"
	"runtime"
	"runtime/debug"
	"sync"

	"github.com/proxy-wasm/proxy-wasm-go-sdk/proxywasm"
	"github.com/proxy-wasm/proxy-wasm-go-sdk/proxywasm/types"
)

// Each release here changes the plugin in a harmless way.
func makeHarmlessChange(release string) {
	switch release {
	case "good-security-headers":
		onResponse = func(*request) { _ = proxywasm.ReplaceHttpResponseHeader("x-frame-options", "DENY") }
	case "good-refusals-in-json":
		refusal = func(status uint32) []byte {
			body, _ := json.Marshal(map[string]uint32{"error": status})
			return body
		}
	case "good-logs-in-json":
		onRequest = func(*request) {
			headers, _ := proxywasm.GetHttpRequestHeaders()
			line, _ := json.Marshal(headers)
			proxywasm.LogDebug(string(line))
		}
	case "good-parses-the-query":
		onRequest = func(r *request) {
			if target, err := url.ParseRequestURI(r.path); err == nil {
				proxywasm.LogDebug(target.Query().Encode())
			}
		}
	case "good-compiles-a-regexp-once":
		pattern := sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?i)union\s+select|<script`) })
		onRequest = func(r *request) { proxywasm.LogDebugf("%t", pattern().MatchString(r.path)) }
	case "good-checksum-of-each-order":
		onOrder = func(body []byte, _ map[string]any) { proxywasm.LogDebugf("%x", sha256.Sum256(body)) }
	case "good-makes-much-garbage":
		onRequest = func(r *request) { proxywasm.LogDebugf("%d", len(bytes.Repeat([]byte(r.path), 2000))) }
	case "good-collects-garbage-rarely":
		onConfigure = func([]byte) { debug.SetGCPercent(400) }
	case "good-collects-garbage-in-the-timer":
		onTick = runtime.GC
	case "good-keeps-the-last-5000-requests":
		recent := make([][][2]string, 5000)
		onRequest = func(r *request) { recent[r.id%5000], _ = proxywasm.GetHttpRequestHeaders() }
	case "good-tracks-open-requests":
		open := map[uint32]string{}
		onRequest = func(r *request) { open[r.id] = r.path }
		onEnd = func(r *request) { delete(open, r.id) }
	case "good-large-table-at-start":
		table := map[string]int{}
		onConfigure = func([]byte) {
			for number := range 50_000 {
				table[fmt.Sprint("/blocked/", number)] = number
			}
		}
		onRequest = func(r *request) { proxywasm.LogDebugf("%d", table[r.path]) }
	case "good-reports-orders-without-waiting":
		onLogin = func(r *request) {
			if r.path == r.config.Orders {
				_ = r.call("/audit", func(string) {})
			}
		}
	case "good-buffers-each-response":
		onResponseChunk = func(_ *request, _ int, isLast bool) types.Action {
			if isLast {
				return types.ActionContinue
			}
			return types.ActionPause
		}
	}
}
