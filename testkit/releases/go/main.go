// The plugin of ../README.md, with the Go SDK. The linker sets the name of the release to build.
package main

import (
	"encoding/json"

	"github.com/proxy-wasm/proxy-wasm-go-sdk/proxywasm"
	"github.com/proxy-wasm/proxy-wasm-go-sdk/proxywasm/types"
)

var release = "baseline"

func main() {}

func init() {
	makeMistake(release)
	makeHarmlessChange(release)
	proxywasm.SetPluginContext(func(uint32) types.PluginContext { return &plugin{} })
}

type plugin struct {
	types.DefaultPluginContext
	config config
}

func (p *plugin) OnPluginStart(int) types.OnPluginStartStatus {
	text, err := proxywasm.GetPluginConfiguration()
	if err != nil || json.Unmarshal(text, &p.config) != nil {
		return types.OnPluginStartStatusFailed
	}
	_ = proxywasm.SetTickPeriodMilliSeconds(1000)
	onConfigure(text)
	return types.OnPluginStartStatusOK
}

func (p *plugin) OnTick() {
	onTick()
	requestsSinceTick = 0
}

func (p *plugin) NewHttpContext(id uint32) types.HttpContext {
	return &request{id: id, config: &p.config}
}

func (r *request) OnHttpRequestHeaders(_ int, isLast bool) types.Action {
	requestsSinceTick++
	return r.check(isLast)
}

func (r *request) OnHttpRequestBody(size int, isLast bool) types.Action {
	r.bodySize = size
	if r.isOrder && !isLast {
		return types.ActionPause
	}
	return r.checkOrder()
}

func (r *request) OnHttpRequestTrailers(int) types.Action {
	return r.checkOrder()
}

func (r *request) OnHttpResponseHeaders(int, bool) types.Action {
	_ = proxywasm.RemoveHttpResponseHeader("x-internal")
	_ = proxywasm.ReplaceHttpResponseHeader("x-release", release)
	onResponse(r)
	return types.ActionContinue
}

func (r *request) OnHttpResponseBody(size int, isLast bool) types.Action {
	return onResponseChunk(r, size, isLast)
}

func (r *request) OnHttpStreamDone() {
	onEnd(r)
}
