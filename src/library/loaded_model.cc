#include "library/loaded_model.h"

#include "text/grammar/factory.h"

namespace strait::library {

LoadedModel::LoadedModel(const LoadArguments& arguments)
    : files_(open_model(arguments.model, arguments.engine)),
      text_(files_, arguments.text),
      engine_(prepare_schedule(files_.config, files_.tensors.get(), arguments.engine),
              files_.weights(), arguments.engine),
      filters_(make_filter_factory(text_.tokenizer())),
      api_{.model = text_,
           .model_names = {arguments.model.name},
           .context = engine_.schedule().options.limits.context,
           .notice = [](std::string_view) {},
           .refuses_unknown_fields = true},
      service_(text_, engine_, arguments.max_waiting, filters_.get()) {}

}  // namespace strait::library
